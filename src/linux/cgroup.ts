import {
  closeSync,
  existsSync,
  mkdirSync,
  openSync,
  readFileSync,
  readlinkSync,
  readSync,
  rmdirSync,
  writeFileSync,
} from 'node:fs'
import { writeFile } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { hasCode } from '../common/errors.ts'
import { SIGKILL, signal } from './spawn.ts'

const ROOT = '/sys/fs/cgroup'
const V1_CONTROLLERS = ['memory', 'cpu', 'cpuacct', 'pids', 'freezer']
const V2_CONTROLLERS = ['memory', 'cpu', 'pids']
/** The container's entry point and the systemd unit start Berth in a leaf of this name, and leave its parent to it. */
const OWN_LEAF = 'berth.main'
const HOST_PID_NAMESPACE = 'pid:[4026531836]'
const CPU_PERIOD_US = 100_000

const digits = Buffer.alloc(32)

const isV2 = () => existsSync(join(ROOT, 'cgroup.controllers'))

/** Version 2 takes no children with limits where there are processes, so without a delegated cgroup this is the top. */
function v2Parent(): string {
  const own = /^0::(.*)$/m.exec(readFileSync('/proc/self/cgroup', 'utf8'))?.[1] ?? '/'
  return basename(own) === OWN_LEAF ? dirname(own) : '/'
}

/** In version 1 a frozen task cannot die, and so would keep a container that is killed from ever ending. */
export const mayStayFrozen = () => isV2() || readlinkSync('/proc/self/ns/pid') === HOST_PID_NAMESPACE

export function missingControllers(): string[] {
  if (!isV2()) return V1_CONTROLLERS.filter((name) => !existsSync(join(ROOT, name, 'cgroup.procs')))
  const present = readFileSync(join(ROOT, v2Parent(), 'cgroup.controllers'), 'utf8').split(/\s+/)
  return V2_CONTROLLERS.filter((name) => !present.includes(name))
}

/** Enough to find a cgroup again from another process. */
export interface CgroupLocation {
  version: 1 | 2
  /** As an OCI runtime takes it. */
  path: string
  /** By controller. Version 2 has one folder for all. */
  folders: Record<string, string>
}

/** Where it can, it lies under this process's pod or service, whose limits still hold and with which it ends. */
export function locateCgroup(name: string): CgroupLocation {
  if (isV2()) {
    const path = join(v2Parent(), name)
    const folders = Object.fromEntries(V1_CONTROLLERS.map((controller) => [controller, join(ROOT, path)]))
    return { version: 2, path, folders }
  }
  const folders: Record<string, string> = {}
  for (const line of readFileSync('/proc/self/cgroup', 'utf8').trim().split('\n')) {
    const [, controllers = '', own = ''] = /^\d+:(?:name=)?([^:]+):(.*)$/.exec(line) ?? []
    for (const controller of controllers.split(',').filter(Boolean)) {
      // A container may see its own cgroup as the top of the hierarchy.
      const parent = join(ROOT, controller, own)
      folders[controller] = join(existsSync(parent) ? parent : join(ROOT, controller), name)
    }
  }
  return { version: 1, path: name, folders }
}

const freezers = {
  1: { file: 'freezer.state', freeze: 'FROZEN', thaw: 'THAWED' },
  2: { file: 'cgroup.freeze', freeze: '1', thaw: '0' },
}

export class Cgroup {
  readonly #v1: boolean

  constructor(readonly location: CgroupLocation) {
    this.#v1 = location.version === 1
  }

  child(name: string): Cgroup {
    return this.#related((path) => join(path, name))
  }

  parent(): Cgroup {
    return this.#related(dirname)
  }

  create({ cpus, tasks, memoryBytes }: { cpus: number; tasks?: number; memoryBytes?: number }): this {
    const enable = V2_CONTROLLERS.map((name) => `+${name}`).join(' ')
    if (!this.#v1) writeFileSync(this.#path('memory', '../cgroup.subtree_control'), enable)
    for (const controller of V1_CONTROLLERS) mkdirSync(this.#path(controller, ''), { recursive: true })
    const quota = cpus * CPU_PERIOD_US
    if (this.#v1) this.#write('cpu', 'cpu.cfs_quota_us', quota)
    else this.#write('cpu', 'cpu.max', `${quota} ${CPU_PERIOD_US}`)
    if (tasks) this.#write('pids', 'pids.max', tasks)
    if (!memoryBytes) return this
    this.#write('memory', this.#v1 ? 'memory.limit_in_bytes' : 'memory.max', memoryBytes)
    const swap = this.#v1 ? 'memory.swappiness' : 'memory.swap.max'
    if (existsSync(this.#path('memory', swap))) this.#write('memory', swap, 0)
    return this
  }

  /** 1 is what a new cgroup has. */
  setCpuShare(share: number): void {
    this.#write('cpu', this.#v1 ? 'cpu.shares' : 'cpu.weight', Math.round(share * (this.#v1 ? 1024 : 100)))
  }

  /** At the ceiling, tasks wait instead of being killed. Version 2 does that anyway, in `setMemoryCeiling`. */
  spareFromKiller(): void {
    if (this.#v1) this.#write('memory', 'memory.oom_control', 1)
  }

  /** Put before a command, this has it start in the cgroup. */
  get entry(): string[] {
    const folders = new Set(V1_CONTROLLERS.map((controller) => this.#path(controller, 'cgroup.procs')))
    return ['sh', '-ec', 'until [ "$1" = -- ]; do echo 0 >"$1"; shift; done; shift; exec "$@"', '-', ...folders, '--']
  }

  /** Where allocation stalls. Lowering it reclaims memory, which takes time, and fails if too much is in use. */
  async setMemoryCeiling(bytes: number): Promise<void> {
    const set = (file: string, value: number) => writeFile(this.#path('memory', file), String(value))
    if (this.#v1) return set('memory.limit_in_bytes', bytes)
    await set('memory.high', bytes)
    await set('memory.max', Math.round(bytes * 1.25))
  }

  /** All that is charged to it, cache included. Much cheaper to read than `memory`. */
  memoryCharged(): number {
    using charged = this.openMemoryCharged()
    return charged.read()
  }

  /** The same, for one who asks often. */
  openMemoryCharged() {
    const fd = openSync(this.#path('memory', this.#v1 ? 'memory.usage_in_bytes' : 'memory.current'), 'r')
    return {
      read: () => Number(digits.toString('latin1', 0, readSync(fd, digits, 0, digits.length, 0))),
      [Symbol.dispose]: () => closeSync(fd),
    }
  }

  /** `held` is what the kernel cannot take back. */
  memory(): { held: number; cache: number } {
    const stat = this.#counters('memory', 'memory.stat')
    const [anonymous, files] = this.#v1 ? [stat('rss'), stat('cache')] : [stat('anon'), stat('file')]
    const cache = files - stat('shmem')
    return { held: Math.max(anonymous + stat('shmem'), this.memoryCharged() - cache), cache }
  }

  cpuMilliseconds(): number {
    if (this.#v1) return Number(this.#read('cpuacct', 'cpuacct.usage')) / 1e6
    return this.#counters('cpu', 'cpu.stat')('usage_usec') / 1e3
  }

  /** Which limit, if any, the kernel has had to enforce by force. */
  exhausted(): 'memory' | 'tasks' | undefined {
    if (this.#counters('memory', this.#v1 ? 'memory.oom_control' : 'memory.events')('oom_kill') > 0) return 'memory'
    return this.#counters('pids', 'pids.events')('max') > 0 ? 'tasks' : undefined
  }

  get freezer() {
    const { file, freeze, thaw } = freezers[this.location.version]
    return { path: this.#path('freezer', file), freeze, thaw }
  }

  setFrozen(frozen: boolean): void {
    const { path, freeze, thaw } = this.freezer
    writeFileSync(path, frozen ? freeze : thaw)
  }

  /** Returns whether there was anything to kill. */
  kill(): boolean {
    if (!existsSync(this.freezer.path)) return false
    const pids = this.#read('freezer', 'cgroup.procs').split('\n').filter(Boolean)
    for (const pid of pids) signal(Number(pid), SIGKILL)
    // In version 1 a frozen task does not die.
    this.setFrozen(false)
    return pids.length > 0
  }

  async destroy(): Promise<void> {
    for (let attempt = 0; ; attempt++) {
      try {
        this.kill()
        // The freezer's goes last, as it is what finds the processes.
        const { freezer, ...others } = this.location.folders
        for (const folder of [...Object.values(others), freezer]) if (folder && existsSync(folder)) rmdirSync(folder)
        return
      } catch (error) {
        if (!hasCode(error, 'EBUSY') || attempt > 300) throw error
        await sleep(Math.min(2 + attempt, 100))
      }
    }
  }

  #related(to: (path: string) => string): Cgroup {
    const { version, path, folders } = this.location
    const moved = Object.entries(folders).map(([controller, folder]) => [controller, to(folder)])
    return new Cgroup({ version, path: to(path), folders: Object.fromEntries(moved) })
  }

  #path(controller: string, file: string): string {
    return join(this.location.folders[controller] ?? join(ROOT, controller, 'missing'), file)
  }

  #read(controller: string, file: string): string {
    return readFileSync(this.#path(controller, file), 'latin1')
  }

  #write(controller: string, file: string, value: string | number): void {
    writeFileSync(this.#path(controller, file), String(value))
  }

  #counters(controller: string, file: string): (name: string) => number {
    const text = this.#read(controller, file)
    return (name) => Number(new RegExp(`^${name} (\\d+)`, 'm').exec(text)?.[1] ?? 0)
  }
}
