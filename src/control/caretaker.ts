import type { Cancel, Clock } from '../common/clock.ts'
import { hasCode, messageOf } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { HOUR, limits, MINUTE, SECOND } from '../common/limits.ts'
import type { Log } from '../common/log.ts'
import type { SandboxId, WorkerId } from '../identity/execution.ts'
import { startChore } from './chores.ts'
import type { Fleet } from './fleet.ts'
import type { Lifecycle } from './lifecycle/lifecycle.ts'
import type { Replicas } from './replicas.ts'
import type { Snapshots } from './snapshots.ts'
import { onOrBoundFor, sandboxIds } from './store/sandboxes.ts'
import type { Database } from './store/schema.ts'
import type { Timeline } from './timeline.ts'

const EXPIRE_EVERY = 250
const FINISH_EVERY = 2 * SECOND
/** A pause on timeout that fails is tried again, and never turns into a kill. A costly failure waits longer. */
const RETRY_AFTER = 10 * SECOND
const REST_PER_EFFORT = 20
const EVACUATIONS_AT_ONCE = 4

interface Dependencies {
  db: Database
  lifecycle: Lifecycle
  snapshots: Snapshots
  fleet: Fleet
  timeline: Timeline
  replicas: Pick<Replicas, 'isAlive'>
  /** Listing a bucket costs more than listing a folder. */
  sweepMs: number
  clock: Clock
  log: Log
}

/** The control plane's own chores: timeouts, unfinished operations, clean-up, and emptying workers. */
export class Caretaker {
  readonly #suspected = new Set<SandboxId>()
  readonly #resting = new Set<SandboxId>()

  constructor(private readonly deps: Dependencies) {}

  start(): Cancel {
    const { db, lifecycle, snapshots, timeline, replicas, sweepMs, clock } = this.deps
    const chore = (name: string, ms: number, run: () => Promise<unknown>) => startChore(this.deps, name, ms, run)
    const chores = [
      chore('act on timeouts', EXPIRE_EVERY, async () => {
        for (const id of await sandboxIds(db, { phases: ['running', 'lost'], endsBefore: Math.floor(clock.now()) })) {
          this.#attend(id, () => lifecycle.expire(id))
        }
      }),
      chore('finish operations', FINISH_EVERY, async () => {
        for (const id of await sandboxIds(db, { phases: ['starting', 'activating', 'saving'] })) {
          this.#attend(id, () => lifecycle.tend(id))
        }
      }),
      chore('remove unused snapshots', sweepMs, async () => {
        await snapshots.releaseHolds((owner) => replicas.isAlive(owner))
        await snapshots.sweep()
      }),
      chore("remove forgotten sandboxes' generations", HOUR, () => snapshots.sweepGenerations()),
      chore('write timelines', SECOND, () => timeline.flush()),
      chore('forget ended sandboxes', MINUTE, async () => {
        const cutoff = Math.round(clock.now() - limits.endedSandboxKept)
        await db.deleteFrom('replicas').where('alive_until', '<', cutoff).execute()
        await db.deleteFrom('sandboxes').where('phase', '=', 'ended').where('ends_at', '<', cutoff).execute()
      }),
    ]
    return () => {
      for (const stop of chores) stop()
    }
  }

  /** A worker's report disagrees with the database about this sandbox. */
  suspect(id: SandboxId): void {
    if (this.#suspected.has(id)) return
    this.#suspected.add(id)
    this.deps.lifecycle
      .tend(id)
      .catch((error) => this.#complain(id, error))
      .finally(() => this.#suspected.delete(id))
  }

  /** Moves or pauses every sandbox of one worker, or with none named, pauses all. Throws the first failure at the end. */
  async evacuate(worker?: WorkerId): Promise<void> {
    const { db, lifecycle, fleet } = this.deps
    if (worker) await fleet.setDraining(worker, true)
    const failures: unknown[] = []
    const ids = worker
      ? await onOrBoundFor(db, worker)
      : await sandboxIds(db, { phases: ['starting', 'activating', 'running', 'saving'] })
    await inParallel(ids, EVACUATIONS_AT_ONCE, (id) =>
      lifecycle.evacuate(id, worker).catch((error) => {
        if (this.#complain(id, error)) failures.push(error)
      }),
    )
    if (failures.length > 0) throw failures[0]
  }

  #attend(id: SandboxId, action: () => Promise<unknown>): void {
    if (this.deps.lifecycle.isBusy(id) || this.#resting.has(id)) return
    const started = this.deps.clock.uptime()
    action().catch((error) => {
      if (!this.#complain(id, error)) return
      this.#resting.add(id)
      const effort = hasCode(error, 'unavailable') ? 0 : this.deps.clock.uptime() - started
      this.deps.clock.after(Math.max(RETRY_AFTER, effort * REST_PER_EFFORT), () => this.#resting.delete(id))
    })
  }

  #complain(sandbox: SandboxId, error: unknown): boolean {
    if (hasCode(error, 'not_found')) return false
    this.deps.log.warn({ sandbox, reason: messageOf(error) }, 'a lifecycle step failed')
    return true
  }
}
