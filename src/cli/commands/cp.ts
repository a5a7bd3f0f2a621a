import type { Command } from 'commander'
import { Tally } from '../copy/tally.ts'
import { mistake } from '../failure.ts'
import { hint, report } from '../output.ts'
import { sandboxId } from '../sandbox-ids.ts'
import { type Json, reportingCommand, withClient } from './define.ts'

const inSandbox = (text: string) => /^([a-z0-9]*):(.*)$/s.exec(text)

export function addCopyCommand(program: Command): void {
  reportingCommand(program, 'cp', 'copy a file or a folder to or from a sandbox', [
    'berth cp report.csv k3f:              # into its home folder',
    'berth cp ./project/. k3f:/srv/app     # only the contents',
    'berth cp k3f:results .',
  ])
    .argument('<source>', 'a local path, or SANDBOX:PATH')
    .argument('<destination>', 'the other kind; if it is a folder, the copy goes into it')
    .option('-u, --user <name>', 'the user to read or write as in the sandbox')
    .action(
      withClient(async (client, source: string, destination: string, options: Json & { user?: string }) => {
        const [from, to] = [inSandbox(source), inSandbox(destination)]
        const [, typed = '', path] = from ?? to ?? []
        if (!from === !to)
          throw mistake('exactly one side must be SANDBOX:PATH\nStart a local name that has a colon with ./')
        if (['', '-'].includes(from ? destination : source))
          throw mistake('the local side must be a path\nFor stdin or stdout, use `berth exec` with cat or tar')
        const remote = { client, id: await sandboxId(client, typed), path: path || '.', user: options.user }
        const { download, upload } = await import('../copy/transfer.ts')
        const tally = new Tally()
        const copying = from ? download(remote, destination, tally) : upload(source, remote, tally)
        await copying.finally(() => tally[Symbol.dispose]())
        await report(options, { files: tally.files })
        hint(`Copied ${tally.summary}`)
      }),
    )
}
