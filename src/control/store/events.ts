import { limits } from '../../common/limits.ts'
import type { Database } from './schema.ts'

/** One line of a sandbox's timeline. */
export type TimelineEvent = { at: number; kind: string; [detail: string]: unknown }

export async function insertEvents(db: Database, sandbox: string, events: TimelineEvent[]): Promise<void> {
  const rows = events.map(({ at, kind, ...detail }) => ({ sandbox, at, kind, detail_json: JSON.stringify(detail) }))
  await db.insertInto('events').values(rows).execute()
  const own = db.selectFrom('events').select('id').where('sandbox', '=', sandbox)
  const newestDropped = own.orderBy('id', 'desc').limit(1).offset(limits.eventsPerSandbox)
  await db.deleteFrom('events').where('sandbox', '=', sandbox).where('id', '<=', newestDropped).execute()
}

export async function listEvents(db: Database, sandbox: string): Promise<TimelineEvent[]> {
  const rows = await db
    .selectFrom('events')
    .selectAll()
    .where('sandbox', '=', sandbox)
    .orderBy('at')
    .orderBy('id')
    .execute()
  return rows.map(({ at, kind, detail_json }) => ({ at, kind, ...JSON.parse(detail_json) }))
}
