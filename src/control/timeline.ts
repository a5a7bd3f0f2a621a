import type { Clock } from '../common/clock.ts'
import { hasCode } from '../common/errors.ts'
import type { SandboxId } from '../identity/execution.ts'
import { insertEvents, listEvents, type TimelineEvent } from './store/events.ts'
import type { Database } from './store/schema.ts'

const DISTINCT_PER_FLUSH = 50

type Counted = TimelineEvent & { count: number }

/** Takes events from the request path without a write for each. Equal ones between two flushes become one, counted. */
export class Timeline {
  #pending = new Map<SandboxId, Map<string, Counted>>()

  constructor(
    private readonly db: Database,
    private readonly clock: Clock,
  ) {}

  note(sandbox: SandboxId, kind: string, detail: object): void {
    this.#add(sandbox, kind + JSON.stringify(detail), { at: this.clock.now(), kind, ...detail, count: 1 })
  }

  /** What an outage keeps out of the database waits for the next time. */
  async flush(): Promise<void> {
    const pending = this.#pending
    if (pending.size === 0) return
    this.#pending = new Map()
    try {
      await this.db.transaction().execute(async (tx) => {
        for (const [sandbox, events] of pending) {
          const exists = await tx.selectFrom('sandboxes').select('id').where('id', '=', sandbox).executeTakeFirst()
          if (exists) await insertEvents(tx, sandbox, [...events.values()])
        }
      })
    } catch (error) {
      if (!hasCode(error, 'unavailable')) throw error
      const later = this.#pending
      this.#pending = pending
      for (const [sandbox, events] of later) for (const [key, event] of events) this.#add(sandbox, key, event)
      throw error
    }
  }

  async read(sandbox: SandboxId): Promise<TimelineEvent[]> {
    await this.flush()
    return listEvents(this.db, sandbox)
  }

  #add(sandbox: SandboxId, key: string, event: Counted): void {
    const events = this.#pending.getOrInsertComputed(sandbox, () => new Map())
    const same = events.get(key)
    if (same) same.count += event.count
    else if (events.size < DISTINCT_PER_FLUSH) events.set(key, event)
  }
}
