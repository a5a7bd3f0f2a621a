import { lstatSync, realpathSync, statSync } from 'node:fs'
import { basename, dirname, join, resolve } from 'node:path'
import { extract } from 'tar-stream'
import type { BerthClient } from '../../client/client.ts'
import { RemoteProcess } from '../../client/process.ts'
import { KiB, limits } from '../../common/limits.ts'
import { Exit, mistake } from '../failure.ts'
import { signalCode } from '../output.ts'
import { firstSignal } from '../signals.ts'
import { packed } from './pack.ts'
import type { Tally } from './tally.ts'
import { Unpacker } from './unpack.ts'

const KEPT_COMPLAINTS = 4 * KiB
const NOT_FOUND = 127
/** Makes `$1` a path that no program takes for an option, with `~` as the home folder. */
const AS_PATH = `case $1 in "~" | "~/"*) p=$HOME\${1#?} ;; /*) p=$1 ;; *) p=./$1 ;; esac`

/** GNU tar reads and writes 10 KiB at a time by default, which halves the speed. Other tars ignore this. */
const env = { TAR_OPTIONS: '--blocking-factor=256' }

interface Remote {
  client: BerthClient
  id: string
  path: string
  user?: string
}

/** Runs a script in the sandbox, with `$p` as the path. `succeeded` fails with the first thing that it complained of. */
function script({ client, id, user }: Remote, text: string, args: string[], onOutput = (_: Uint8Array): unknown => 0) {
  let complaints = ''
  const command: [string, ...string[]] = ['/bin/sh', '-c', `${AS_PATH}; ${text}`, 'sh', ...args]
  const remote = new RemoteProcess(client, id, { type: 'start', command, user, env }, (bytes, stream) => {
    if (stream === 'stdout') return onOutput(bytes)
    complaints = (complaints + Buffer.from(bytes)).slice(0, KEPT_COMPLAINTS)
    return undefined
  })
  const interrupted = firstSignal().then((signal) => Promise.reject(new Exit(signalCode(signal))))
  const succeeded = Promise.race([remote.exited, interrupted]).then((exit) => {
    if ('code' in exit && exit.code === 0) return
    if ('code' in exit && exit.code === NOT_FOUND) throw mistake('the sandbox has no tar\nInstall it in the template')
    const [first = ''] = complaints.split('\n')
    const advice = first.includes('Permission denied') ? '\nPass --user root to copy as root' : ''
    throw mistake(`in the sandbox: ${first.replace(/^(sh: \d+|tar): /, '') || 'tar was killed'}${advice}`)
  })
  return { remote, succeeded, [Symbol.dispose]: () => remote.close() }
}

/** What a source is called once it is inside a folder. As with `cp`, `FOLDER/.` means its contents. */
const nameOf = (path: string) => (/^(~|\.\.?|)$/.test(basename(path)) ? '.' : basename(path))

/** The folder that an upload is unpacked in, and its name there. */
async function remoteTarget(source: string, to: Remote): Promise<[folder: string, name: string]> {
  const stats = lstatSync(source, { throwIfNoEntry: false })
  if (!stats) throw mistake(`there is no ${source} on this machine`)
  if (to.path.endsWith('/') || nameOf(source) === '.') return [to.path, nameOf(source)]
  let kind = ''
  const look = 'if [ -d "$p" ]; then printf d; elif [ -e "$p" ]; then printf f; fi'
  await script(to, look, [to.path], (bytes) => (kind = Buffer.from(bytes).toString())).succeeded
  if (kind === 'f' && stats.isDirectory()) throw mistake(`${to.path} is no folder, and a folder cannot replace it`)
  return kind === 'd' ? [to.path, nameOf(source)] : [dirname(to.path), basename(to.path)]
}

export async function upload(source: string, to: Remote, tally: Tally): Promise<void> {
  const [folder, name] = await remoteTarget(source, to)
  using tar = script(to, 'mkdir -p "$p" && exec tar -xpof - -C "$p"', [folder])
  const send = async () => {
    // A message for each small file would be slow.
    let [batch, size]: [Buffer[], number] = [[], 0]
    for await (const chunk of packed(source, name, tally)) {
      batch.push(chunk)
      size += chunk.length
      tally.addBytes(chunk.length)
      if (size < limits.recordPayload) continue
      await tar.remote.write(Buffer.concat(batch))
      // Writes to a process that has ended never wait, and its exit must still be heard.
      await new Promise(setImmediate)
      ;[batch, size] = [[], 0]
    }
    await tar.remote.write(Buffer.concat(batch))
    tar.remote.end()
  }
  await Promise.all([send(), tar.succeeded])
}

/** An earlier copy could have left a link to anywhere, so one is followed only if a slash asks for that. */
function localTarget(destination: string, name: string): string {
  const existing = lstatSync(destination, { throwIfNoEntry: false })
  if (existing?.isSymbolicLink()) {
    const isFolder = statSync(destination, { throwIfNoEntry: false })?.isDirectory()
    const next = isFolder ? `To copy into its folder, write ${destination}/` : 'Remove it, or name what it leads to'
    throw mistake(`${destination} is a symbolic link\n${next}`)
  }
  if (existing?.isDirectory()) return join(realpathSync(destination), name)
  if (existing && !existing.isFile()) throw mistake(`${destination} is no file or folder\nTry \`berth exec\` with cat`)
  return resolve(destination, destination.endsWith('/') ? name : '.')
}

export async function download(from: Remote, destination: string, tally: Tally): Promise<void> {
  const name = nameOf(from.path)
  const unpacker = new Unpacker(name, localTarget(destination, name), tally)
  const archive = extract()
  const folder = name === '.' ? from.path : dirname(from.path)
  using tar = script(from, 'cd "$p" && exec tar -cf - "./$2"', [folder, name], (bytes) => {
    tally.addBytes(bytes.length)
    return archive.write(bytes) || new Promise<void>((resolve) => archive.once('drain', resolve))
  })
  tar.succeeded.then(
    () => archive.end(undefined),
    (error) => archive.destroy(error),
  )
  await unpacker.unpack(archive)
  await tar.succeeded
}
