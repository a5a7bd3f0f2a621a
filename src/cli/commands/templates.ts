import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import type { Command } from 'commander'
import type { BerthClient } from '../../client/client.ts'
import { BerthError, messageOf } from '../../common/errors.ts'
import { type Build, type LogEntry, logText, readBuildLog } from '../build-log.ts'
import { throwawaySandbox, withSize } from '../creation.ts'
import { clientVariables } from '../env-file.ts'
import { mistake } from '../failure.ts'
import { inert, mebibytes, print, printTable, relativeTime, report, write } from '../output.ts'
import { withProgress } from '../progress.ts'
import { path } from '../values.ts'
import { examples, type Json, reportingCommand, withClient } from './define.ts'

type BuildOptions = Json & { file?: string; cache: boolean; cpus?: number; memoryMib?: number; diskMib?: number }

/** With `--json`, stdout is kept for the result. */
const logShower = (options: Json) => (entries: LogEntry[]) =>
  write(options.json ? process.stderr : process.stdout, entries.map((entry) => `${inert(logText(entry))}\n`).join(''))

function readDockerfile(file: string): string {
  try {
    return new TextDecoder().decode(readFileSync(file))
  } catch (error) {
    throw mistake(`cannot read the Dockerfile: ${messageOf(error)}\nName its folder after the template, or pass --file`)
  }
}

/** E2B's client reads the Dockerfile and uploads the files that it copies. */
async function startBuild(client: BerthClient, name: string, folder: string, options: BuildOptions): Promise<Build> {
  const dockerfile = readDockerfile(options.file ?? join(folder, 'Dockerfile'))
  // This fails as other commands do, if the server or the key is wrong.
  await client.call('GET /key')
  const variables = clientVariables(new URL(client.url), client.key)
  Object.assign(process.env, variables)
  const { Template } = await import('e2b')
  const template = Template({ fileContextPath: folder }).fromDockerfile(dockerfile)
  const { templateId, buildId } = await Template.buildInBackground(template, name, {
    apiKey: client.key,
    apiUrl: client.url,
    sandboxUrl: client.url,
    domain: variables.E2B_DOMAIN,
    debug: false,
    requestTimeoutMs: 0,
    cpuCount: options.cpus,
    memoryMB: options.memoryMib,
    minFreeDiskMb: options.diskMib,
    skipCache: !options.cache,
  })
  return { id: templateId, build: buildId }
}

async function findTemplate(client: BerthClient, name: string) {
  const all = await client.e2b('GET /templates')
  const found = all.find(({ templateID, names }) => templateID === name || names.includes(name))
  if (!found) throw new BerthError('not_found', `template ${JSON.stringify(name)} was not found`)
  return found
}

export function addTemplateCommands(program: Command): void {
  const templates = program
    .command('templates')
    .description('list, build and remove templates')
    .addHelpText('after', examples(['berth templates build app .', 'berth templates prepare code-interpreter-v1']))

  reportingCommand(templates, 'ls', 'list the templates', ['berth templates ls']).action(
    withClient(async (client, options: Json) =>
      printTable(options, await client.e2b('GET /templates'), {
        NAME: ({ names }) => names.join(),
        STATUS: ({ buildStatus }) => buildStatus,
        CPUS: ({ cpuCount }) => cpuCount,
        MEMORY: ({ memoryMB }) => mebibytes(memoryMB),
        DISK: ({ diskSizeMB }) => mebibytes(diskSizeMB),
        UPDATED: ({ updatedAt }) => relativeTime(updatedAt),
      }),
    ),
  )

  const build = reportingCommand(templates, 'build', 'build a template from a Dockerfile, showing its log', [
    'berth templates build app',
    'berth templates build app:v2 ./service --file ./service/Dockerfile.sandbox --memory-mib 2048',
  ])
  withSize(build)
    .argument('<name>', 'NAME or NAME:TAG')
    .argument('[folder]', 'where COPY takes its files from (default: here)', path)
    .option('-f, --file <file>', "the Dockerfile (default: the folder's)", path)
    .option('--no-cache', 'run every step, and pull the image again')
    .action(
      withClient(async (client, name: string, folder: string | undefined, options: BuildOptions) => {
        const started = await withProgress('Uploading files', startBuild(client, name, folder ?? path('.'), options))
        const { status, reason } = await readBuildLog(client, started, logShower(options))
        if (status !== 'ready') {
          const again = `berth templates logs ${name.split(':')[0]} --build ${started.build}`
          throw mistake(`the build failed: ${reason?.message.split('\n')[0]}\nIts log is kept: ${again}`)
        }
        const result = { name, templateID: started.id, buildID: started.build }
        await report(options, result, `Built ${name}. To try it: berth run -t ${name}`)
      }),
    )

  reportingCommand(templates, 'logs', "show a build's log", ['berth templates logs app'])
    .argument('<name>', "a template's name")
    .option('--build <id>', 'which build (default: the one in use, or else the latest)')
    .option('-f, --follow', 'go on until the build ends')
    .addHelpText('after', '\nWith --json it prints an entry to a line.')
    .action(
      withClient(async (client, name: string, options: Json & { build?: string; follow?: boolean }) => {
        const { templateID, buildID, buildCount } = await findTemplate(client, name)
        if (buildCount === 0) throw mistake(`${name} has no build, and so no log`)
        const show = (entries: LogEntry[]) =>
          print(entries.map(options.json ? (entry) => JSON.stringify(entry) : logText))
        await readBuildLog(client, { id: templateID, build: options.build ?? buildID }, show, {
          follow: options.follow ?? false,
        })
      }),
    )

  reportingCommand(templates, 'prepare', 'start a template once, so that its first real use does not wait', [
    'berth templates prepare code-interpreter-v1',
  ])
    .argument('<name>', "a template's name")
    .action(
      withClient(async (client, name: string, options: Json) => {
        await using _ = await throwawaySandbox(client, { templateID: name }, logShower(options))
        await report(options, { name }, `${name} is ready`)
      }),
    )

  reportingCommand(templates, 'rm', 'remove a template; its sandboxes run on', ['berth templates rm app'])
    .argument('<name>', "a template's name")
    .action(
      withClient(async (client, name: string, options: Json) => {
        await client.e2b('DELETE /templates/{id}', { id: name })
        await report(options, { name }, name)
      }),
    )
}
