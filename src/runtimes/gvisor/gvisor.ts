import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs'
import { mkdir, readFile, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { setImmediate } from 'node:timers/promises'
import { KiB, MINUTE } from '../../common/limits.ts'
import { run } from '../../common/run.ts'
import type { GuestSpec, Runtime, Site } from '../runtime.ts'
import { diskFolder, ociSpec } from './oci-spec.ts'
import { mendStateFile } from './state-file.ts'

const COMMAND_DEADLINE = 10 * MINUTE
const PANIC_LOG = 'panic.log'
const KEPT_ERRORS = 4 * KiB

/** Without directfs the sandbox runs as nobody, under a tighter system call filter. */
const FLAGS = [
  '--directfs=false',
  '--overlay2=none',
  '--cpu-num-from-quota',
  '--network=sandbox',
  '--net-disconnect-ok',
]

/** Newer releases would keep outbound connections across a restore, where they could only hang. */
const RESET_OUTBOUND = '--allow-live-tcp-migration=false'
const flagsOfBuild = new Map<string, Promise<string[]>>()

function flagsFor(program: string): Promise<string[]> {
  const probe = () =>
    run([program, RESET_OUTBOUND, '--version']).then(
      () => [...FLAGS, RESET_OUTBOUND],
      () => FLAGS,
    )
  const flags = flagsOfBuild.get(program) ?? probe()
  flagsOfBuild.set(program, flags)
  return flags
}

/**
 * In a mount namespace, as newer releases mount things in their state folder. There the network's settings are
 * hidden, or release 20240729 would take every namespace on a recent kernel for the host's own, and refuse it.
 */
export const APART = [
  'unshare',
  '--mount',
  '--propagation=slave',
  'sh',
  '-c',
  'mount -n -t tmpfs none /proc/sys/net && exec "$@"',
  '-',
]

async function runsc(site: Site, args: string[], transportFd?: number): Promise<void> {
  const program = join(site.build, 'runsc')
  const line = [
    program,
    `--root=${join(site.folder, 'state')}`,
    `--panic-log=${join(site.folder, PANIC_LOG)}`,
    ...(await flagsFor(program)),
    ...args,
    site.name,
  ]
  const [command = '', ...rest] = transportFd === undefined ? line : [...APART, ...line]
  const child = spawn(command, rest, {
    // runsc changes the owner of what it hands the guest as stdio, so that must never be the host's /dev/null.
    stdio: [transportFd ?? 'pipe', 'pipe', 'pipe'],
    env: { PATH: process.env.PATH },
    detached: true,
    timeout: COMMAND_DEADLINE,
    killSignal: 'SIGKILL',
  })
  let errors = ''
  child.stderr?.on('data', (bytes) => {
    errors = (errors + bytes).slice(0, KEPT_ERRORS)
  })
  const [code, signal] = await once(child, 'exit')
  await setImmediate()
  // The guest holds these too, and could write to them without end.
  for (const pipe of child.stdio) pipe?.destroy()
  const [cause] = errors.split(/^goroutine \d+ /m)
  if (code !== 0) throw new Error(`runsc ${args[0]} failed: ${cause?.trim() || signal || `exit code ${code}`}`)
}

export const gvisor: Runtime = {
  name: 'gvisor',

  async start(spec: GuestSpec) {
    const { folder, restore } = spec
    for (const path of [join(folder, 'rootfs'), diskFolder(folder)]) await mkdir(path)
    await writeFile(join(folder, 'config.json'), JSON.stringify(ociSpec(spec)))
    const pidFile = join(folder, 'runtime.pid')
    const action = restore ? ['restore', `--image-path=${restore.folder}`] : ['run']
    await runsc(spec, [...action, '--detach', `--bundle=${folder}`, `--pid-file=${pidFile}`], spec.transportFd)
    return Number(await readFile(pidFile, 'utf8'))
  },

  async checkpoint(site, into) {
    // Without --leave-running, a failed checkpoint kills the guest.
    await runsc(site, ['checkpoint', '--compression=none', '--leave-running', `--image-path=${into}`])
    return { doubt: await mendStateFile(join(into, 'checkpoint.img')) }
  },

  lastWords({ folder }) {
    const path = join(folder, PANIC_LOG)
    return existsSync(path) ? /^(?:panic|fatal error): (.{1,300})/m.exec(readFileSync(path, 'latin1'))?.[1] : undefined
  },

  diskUsed({ folder }) {
    const disk = diskFolder(folder)
    return readdirSync(disk).reduce((sum, name) => sum + statSync(join(disk, name)).blocks * 512, 0)
  },
}
