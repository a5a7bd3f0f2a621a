import { spawn } from 'node:child_process'
import { closeSync, openSync, readFileSync } from 'node:fs'
import { chmod, chown, mkdir, readdir, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { KiB, MiB } from '../../common/limits.ts'
import { pipe } from '../../linux/descriptors.ts'
import type { GuestSpec, Site } from '../runtime.ts'

/** A virtual machine's uid is this plus its PID, which no other live process has. */
const UID_BASE = 1_910_000_000
/** It gives a machine nothing but its own namespace's tap, which is made before the uid is known. */
export const MACHINES_GID = UID_BASE
const CONSOLE = 'console.txt'
const KEPT_CONSOLE = 8 * KiB

export const uidOf = (pid: number) => UID_BASE + pid

/** The names inside a jail. They are the same in every one, so a snapshot fits anywhere. */
export const jailed = {
  api: 'api.sock',
  vsock: 'vsock.sock',
  kernel: 'vmlinux',
  initramfs: 'initramfs',
  image: 'image',
  agent: 'agent',
  disk: 'disk',
  state: 'state',
  memory: 'memory',
  nextState: 'state.next',
  nextMemory: 'memory.next',
} as const

/** The folder that the jailer makes one virtual machine's root. */
export class Jail {
  readonly root: string

  constructor(private readonly site: Site) {
    this.root = join(site.folder, 'firecracker', site.name, 'root')
  }

  pathOf(name: keyof typeof jailed): string {
    return join(this.root, jailed[name])
  }

  /** The jailer becomes Firecracker, under the PID that this returns. */
  async launch({ cgroup, networkPath, resources }: GuestSpec): Promise<{ pid: number; ended: Promise<unknown> }> {
    const { name, folder, build } = this.site
    await mkdir(this.root, { recursive: true })
    const start = ([command = '', ...args]: string[], stdio: ('ignore' | number)[]) =>
      spawn(command, args, { stdio, env: { PATH: process.env.PATH }, cwd: '/', detached: true }).on('error', () => {})
    const [output, kept] = [pipe(), openSync(join(folder, CONSOLE), 'w', 0o600)]
    try {
      // A guest can print without end. Only its last words are kept, and they are written when it has gone.
      const listener = start([...cgroup.entry, 'tail', '-c', `${KEPT_CONSOLE}`], [output.read, kept, 'ignore'])
      const asItsOwnUser = ['sh', '-c', `exec "$0" --uid $((${UID_BASE} + $$)) --gid ${MACHINES_GID} "$@"`]
      const jailer = [join(build, 'jailer'), '--id', name, '--exec-file', join(build, 'firecracker')]
      const largestFile = Math.max(resources.diskMiB, resources.memoryMiB) * MiB
      const walls = ['--chroot-base-dir', folder, '--netns', networkPath, '--resource-limit', `fsize=${largestFile}`]
      const options = ['--api-sock', jailed.api, '--level', 'Error']
      const line = [...cgroup.entry, ...asItsOwnUser, ...jailer, ...walls, '--', ...options]
      const { pid } = start(line, ['ignore', output.write, output.write])
      if (!pid || !listener.pid) throw new Error('the jailer could not be started')
      return { pid, ended: new Promise((resolve) => listener.on('exit', resolve)) }
    } finally {
      for (const fd of [output.read, output.write, kept]) closeSync(fd)
    }
  }

  /** Lets the machine write to one file, which is made if need be. */
  async grant(name: keyof typeof jailed, pid: number): Promise<void> {
    await writeFile(this.pathOf(name), '', { flag: 'a' })
    await chown(this.pathOf(name), uidOf(pid), 0)
    await chmod(this.pathOf(name), 0o600)
  }

  /**
   * Before the guest runs. A subverted Firecracker could otherwise plant links for the worker to follow. It may have
   * done so already, as it has read a snapshot that another one wrote.
   */
  async seal(folder = this.root): Promise<void> {
    await chown(folder, 0, 0)
    await chmod(folder, 0o711)
    for (const entry of await readdir(folder, { withFileTypes: true })) {
      if (entry.isSymbolicLink() || entry.isFIFO()) {
        throw new BerthError('snapshot_unusable', 'Firecracker has put a link or a pipe in its jail')
      }
      if (entry.isDirectory()) await this.seal(join(folder, entry.name))
    }
  }

  /** Its kernel's panic, or else the last thing that it, Firecracker or the jailer said. */
  lastWords(): string | undefined {
    const said = readFileSync(join(this.site.folder, CONSOLE), { encoding: 'latin1', flag: 'a+' })
    const lines = said.split(/[\r\n]+/).filter((line) => line.trim() && !/exit(ing|_code)|Vmm is stopping/.test(line))
    const line = lines.find((line) => line.includes('Kernel panic')) ?? lines.at(-1)
    return line?.replaceAll(/[^ -~]/g, '').slice(0, 300)
  }
}
