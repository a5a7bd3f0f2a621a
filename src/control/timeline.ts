import type { Clock } from '../common/clock.ts'
import type { SandboxId } from '../identity/execution.ts'
import { insertEvents, listEvents, type TimelineEvent } from './store/events.ts'
import type { Database } from './store/schema.ts'

const DISTINCT_PER_FLUSH = 50

/** Takes events from the request path without a write for each. Equal ones between two flushes become one, counted. */
export class Timeline {
  #pending = new Map<SandboxId, Map<string, TimelineEvent & { count: number }>>()

  constructor(
    private readonly db: Database,
    private readonly clock: Clock,
  ) {}

  note(sandbox: SandboxId, kind: string, detail: object): void {
    const events = this.#pending.get(sandbox) ?? new Map()
    this.#pending.set(sandbox, events)
    const key = kind + JSON.stringify(detail)
    const same = events.get(key)
    if (same) same.count++
    else if (events.size < DISTINCT_PER_FLUSH) events.set(key, { at: this.clock.now(), kind, ...detail, count: 1 })
  }

  async flush(): Promise<void> {
    const pending = this.#pending
    if (pending.size === 0) return
    this.#pending = new Map()
    await this.db.transaction().execute(async (tx) => {
      for (const [sandbox, events] of pending) {
        const exists = await tx.selectFrom('sandboxes').select('id').where('id', '=', sandbox).executeTakeFirst()
        if (exists) await insertEvents(tx, sandbox, [...events.values()])
      }
    })
  }

  async read(sandbox: SandboxId): Promise<TimelineEvent[]> {
    await this.flush()
    return listEvents(this.db, sandbox)
  }
}
