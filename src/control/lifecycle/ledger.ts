import type { Clock } from '../../common/clock.ts'
import { BerthError } from '../../common/errors.ts'
import type { SandboxId } from '../../identity/execution.ts'
import type { TimelineEvent } from '../store/events.ts'
import { findSandbox, type Sandbox, swapState } from '../store/sandboxes.ts'
import type { Database } from '../store/schema.ts'
import type { State } from './machine.ts'

/** The rest are looked at again by their own timers. */
const POLLED_AT_ONCE = 1000

export const notFound = (id: string) => new BerthError('not_found', `sandbox ${id} was not found`)

/** Someone else changed the sandbox first: a delete, or another controller that has taken the operation over. */
export class Overtaken extends BerthError {
  /** The epoch that was no longer the sandbox's. */
  constructor(readonly epoch?: number) {
    super('unavailable', 'another operation on the sandbox came first; try again')
  }
}

interface Change {
  endsAt?: number
  /** For the timeline. */
  detail?: object
  /** Runs in the commit's transaction, and may veto it by throwing. */
  provided?: (tx: Database) => Promise<void>
}

/** The one place where sandboxes change state. */
export class Ledger {
  readonly #watchers = new Map<SandboxId, Set<() => void>>()
  #polled = new Map<string, number>()

  constructor(
    private readonly db: Database,
    private readonly clock: Clock,
    readonly owner: string,
  ) {}

  /** Throws if there is no such sandbox, or it has ended. */
  async load(id: SandboxId): Promise<Sandbox> {
    const sandbox = await findSandbox(this.db, id)
    if (!sandbox || sandbox.state.phase.name === 'ended') throw notFound(id)
    return sandbox
  }

  /** Whether its owner keeps any snapshot of it. */
  async hasSnapshots(id: SandboxId): Promise<boolean> {
    const taken = this.db.selectFrom('templates').select('id').where('source', '=', id).where('kind', '=', 'snapshot')
    return Boolean(await taken.limit(1).executeTakeFirst())
  }

  async commit(before: Sandbox, state: State, { endsAt, detail, provided }: Change = {}): Promise<Sandbox> {
    const event = state === before.state ? undefined : this.#eventFor(state, detail)
    const after = await this.db.transaction().execute(async (tx) => {
      await provided?.(tx)
      const change = { state, event, owner: this.owner, endsAt: endsAt && Math.round(endsAt) }
      // Thrown in here, so that whatever `provided` wrote is undone.
      return (await swapState(tx, before, change)) ?? Promise.reject(new Overtaken(before.epoch))
    })
    this.#tell(before.id)
    return after
  }

  /** Calls `changed` after each commit by this process, and after a `poll` that may have found another's. Returns how to stop. */
  watch(id: SandboxId, changed: () => void): () => void {
    const watchers = this.#watchers.get(id) ?? new Set()
    this.#watchers.set(id, watchers.add(changed))
    return () => {
      if (watchers.delete(changed) && watchers.size === 0) this.#watchers.delete(id)
    }
  }

  /** One query for all that are watched, however many streams wait for them. */
  async poll(): Promise<void> {
    const ids = [...this.#watchers.keys()].slice(0, POLLED_AT_ONCE)
    const rows =
      ids.length > 0
        ? await this.db.selectFrom('sandboxes').select(['id', 'epoch']).where('id', 'in', ids).execute()
        : []
    const last = this.#polled
    this.#polled = new Map(rows.map(({ id, epoch }) => [id, epoch]))
    for (const { id, epoch } of rows) if (last.get(id) !== epoch) this.#tell(id as SandboxId)
  }

  #tell(id: SandboxId): void {
    for (const changed of this.#watchers.get(id) ?? []) changed()
  }

  #eventFor({ phase, generation, activation, placement }: State, detail: object | undefined): TimelineEvent {
    const reason = 'reason' in phase ? phase.reason : undefined
    return {
      at: this.clock.now(),
      kind: phase.name,
      generation,
      activation,
      worker: placement.worker,
      reason,
      ...detail,
    }
  }
}
