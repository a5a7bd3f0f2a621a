import { constants, mkdirSync, openSync, readFileSync, writeFileSync, writeSync } from 'node:fs'
import { limits } from '../../common/limits.ts'
import { O_CLOEXEC } from '../../linux/libc.ts'

const AGENT = '/sys/fs/cgroup/berth'
const WORK = `${AGENT}/work`
const ROOTS = `${WORK}/root`
/** Root can always start a command, if only to end a fork bomb. */
const ROOM_FOR_ROOT = 16

const rootsTasks = () => Number(readFileSync(`${ROOTS}/pids.current`, 'latin1'))

/** Opened as root and kept, since a spawn is made as its user. */
function control(path: string): (value: string | number) => void {
  const fd = openSync(path, constants.O_WRONLY | O_CLOEXEC)
  return (value) => void writeSync(fd, String(value), 0)
}

/**
 * The cgroups of all that the user runs, by which it is frozen, and by which root is limited in processes, as Linux
 * exempts it from RLIMIT_NPROC. They are threaded: the spawning thread steps in, and its child is born there.
 */
export class Workload {
  readonly #enter: Record<'agent' | 'work' | 'roots', (thread: 0) => void>
  readonly #freeze: (frozen: number) => void
  readonly #limitRoot: (tasks: number) => void
  #isFrozen = false

  constructor() {
    mkdirSync(ROOTS, { recursive: true })
    writeFileSync(`${AGENT}/cgroup.procs`, '0')
    for (const folder of [WORK, ROOTS]) writeFileSync(`${folder}/cgroup.type`, 'threaded')
    for (const folder of [`${AGENT}/..`, AGENT, WORK]) writeFileSync(`${folder}/cgroup.subtree_control`, '+pids')
    const threadsOf = (folder: string) => control(`${folder}/cgroup.threads`)
    this.#enter = { agent: threadsOf(AGENT), work: threadsOf(WORK), roots: threadsOf(ROOTS) }
    this.#freeze = control(`${WORK}/cgroup.freeze`)
    this.#limitRoot = control(`${ROOTS}/pids.max`)
  }

  setFrozen(frozen: boolean): void {
    this.#isFrozen = frozen
    this.#freeze(Number(frozen))
  }

  /** Call it inside `asUser`. */
  admit(spawn: () => number): number {
    // For a `sudo` that was already on its way. Stepping into a frozen cgroup would freeze the agent for good.
    if (this.#isFrozen) this.#freeze(0)
    const isRoot = process.geteuid?.() === 0
    if (isRoot) this.#limitRoot(Math.max(rootsTasks() + ROOM_FOR_ROOT, limits.processesPerUser))
    this.#enter[isRoot ? 'roots' : 'work'](0)
    try {
      return spawn()
    } finally {
      this.#enter.agent(0)
      if (isRoot) this.#limitRoot(limits.processesPerUser)
      if (this.#isFrozen) this.#freeze(1)
    }
  }
}
