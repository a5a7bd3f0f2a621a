import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { readdirSync, statSync } from 'node:fs'
import { mkdir, readFile, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { setImmediate } from 'node:timers/promises'
import { KiB, MINUTE } from '../../common/limits.ts'
import type { GuestSpec, Runtime, Site } from '../runtime.ts'
import { diskFolder, ociSpec } from './oci-spec.ts'
import { dropEmptyWrites } from './state-file.ts'

const COMMAND_DEADLINE = 10 * MINUTE
const KEPT_ERRORS = 4 * KiB

/** Without directfs the sandbox runs as nobody, under a tighter system call filter. */
const FLAGS = ['--network=none', '--directfs=false', '--overlay2=none', '--cpu-num-from-quota']

async function runsc(site: Site, args: string[], transportFd?: number): Promise<void> {
  const command = [join(site.build, 'runsc'), `--root=${join(site.folder, 'state')}`, ...FLAGS, ...args, site.name]
  // Newer releases mount things in their state folder, which must not outlive them on the host.
  const child = spawn('unshare', ['--mount', '--propagation=slave', '--', ...command], {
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
    const { folder, restoreFrom } = spec
    for (const path of [join(folder, 'rootfs'), diskFolder(folder)]) await mkdir(path)
    await writeFile(join(folder, 'config.json'), JSON.stringify(ociSpec(spec)))
    const pidFile = join(folder, 'runtime.pid')
    const action = restoreFrom ? ['restore', `--image-path=${restoreFrom}`] : ['run']
    await runsc(spec, [...action, '--detach', `--bundle=${folder}`, `--pid-file=${pidFile}`], spec.transportFd)
    return Number(await readFile(pidFile, 'utf8'))
  },

  async checkpoint(site, into) {
    // Without --leave-running, a failed checkpoint kills the guest.
    await runsc(site, ['checkpoint', '--compression=none', '--leave-running', `--image-path=${into}`])
    await dropEmptyWrites(join(into, 'checkpoint.img'))
  },

  diskUsed({ folder }) {
    const disk = diskFolder(folder)
    return readdirSync(disk).reduce((sum, name) => sum + statSync(join(disk, name)).blocks * 512, 0)
  },
}
