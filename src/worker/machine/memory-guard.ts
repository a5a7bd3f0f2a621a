import { setTimeout as sleep } from 'node:timers/promises'
import { MiB, SECOND } from '../../common/limits.ts'
import type { Cgroup } from '../../linux/cgroup.ts'
import type { Supervisor } from '../host.ts'
import { nextBeat } from './beat.ts'

/** The kernel stalls a guest this far past its limit, which leaves the agent room to deal with the culprit. */
const HEADROOM = 256 * MiB
/** The host's tables for a guest's memory, KVM's among them, are charged too, and grow with it. */
const WITH_PAGE_TABLES = 1.01
/** If the culprit takes that too, the ceiling is eased in steps until the agent has had its turn. */
const STEP = 16 * MiB
const STEP_MS = 50
/** About as fast as a guest can fill memory. It sets how soon to look again. */
const BYTES_PER_MS = 2 * MiB
const [FAST_BEAT_MS, SLOW_BEAT_MS] = [100, 500]
const RELEASE_MS = 300
const GIVE_UP = 20 * SECOND

/** Holds a guest to its memory limit by killing the workload at fault, where the kernel would kill the sandbox. */
export class MemoryGuard {
  #stopped = false
  #lifted = false

  constructor(
    private readonly cgroup: Cgroup,
    private readonly limit: number,
  ) {}

  /**
   * The runtime reads the limit as it starts, to tell the guest its size. So the headroom comes afterwards, or as
   * soon as a restore has loaded enough to show that the limit was read.
   */
  async whileStarting<T>(start: Promise<T>): Promise<T> {
    const timer = setInterval(() => {
      if (this.cgroup.memoryCharged() < this.limit / 2) return
      clearInterval(timer)
      this.#setExtra(HEADROOM)
    }, 10)
    const result = await start.finally(() => clearInterval(timer))
    await this.#setExtra(0)
    return result
  }

  /** The runtime writes its checkpoint from inside the cgroup, and must not stall for lack of room to do it. */
  async whileSaving<T>(save: () => Promise<T>): Promise<T> {
    this.#lifted = true
    await this.#setExtra(this.limit + HEADROOM)
    return save().finally(async () => {
      await this.#setExtra(0)
      this.#lifted = false
    })
  }

  async run(supervisor: Supervisor): Promise<void> {
    using charged = this.cgroup.openMemoryCharged()
    while (!this.#stopped) {
      const room = this.limit - charged.read()
      if (room < 0 && this.#isOver()) await this.#relieve(supervisor)
      await nextBeat(room / BYTES_PER_MS >= SLOW_BEAT_MS - FAST_BEAT_MS ? SLOW_BEAT_MS : FAST_BEAT_MS)
    }
  }

  stop(): void {
    this.#stopped = true
  }

  #isOver(): boolean {
    return !this.#stopped && !this.#lifted && this.cgroup.memory().held > this.limit
  }

  async #relieve(supervisor: Supervisor): Promise<void> {
    let extra = 0
    let unanswered = 0
    while (this.#isOver()) {
      if (unanswered > GIVE_UP) return supervisor.condemn(`it ran out of memory (${this.limit / MiB} MiB)`)
      // With no way to the agent, as while the guest is frozen, the ceiling alone holds it.
      const outcome = supervisor.relieveMemory().then(
        () => 'done',
        () => 'unreachable',
      )
      while (!(await Promise.race([outcome, sleep(STEP_MS)])) && unanswered <= GIVE_UP) {
        unanswered += STEP_MS
        extra = Math.min(extra + STEP, HEADROOM)
        await this.#setExtra(extra)
      }
      if (unanswered > GIVE_UP) continue
      if ((await outcome) === 'unreachable') break
      unanswered += RELEASE_MS
      await this.#waitForRelease()
    }
    await this.#setExtra(0)
  }

  /** A killed process's memory goes back gradually, and no second victim should be picked meanwhile. */
  async #waitForRelease(): Promise<void> {
    for (let before = Infinity; !this.#stopped && this.cgroup.memory().held < before - MiB; await sleep(RELEASE_MS)) {
      before = this.cgroup.memory().held
    }
  }

  /** A ceiling that cannot come down yet is set again after the next relief. */
  #setExtra(bytes: number): Promise<void> {
    return this.cgroup.setMemoryCeiling(Math.ceil(this.limit * WITH_PAGE_TABLES) + HEADROOM + bytes).catch(() => {})
  }
}
