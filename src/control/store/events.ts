import { limits } from '../../common/limits.ts'
import type { Database } from './schema.ts'

/** One line of a sandbox's timeline. */
export type TimelineEvent = { at: number; kind: string; [detail: string]: unknown }

export async function insertEvents(db: Database, sandbox: string, events: TimelineEvent[]): Promise<void> {
  const rows = events.map(({ at, kind, ...detail }) => ({
    sandbox,
    at: Math.round(at),
    kind,
    detail_json: JSON.stringify(detail),
  }))
  await db.insertInto('events').values(rows).execute()
  // Apart, so that a busy guest's egress cannot push out the story of its executions.
  for (const isEgress of new Set(events.map(({ kind }) => kind === 'egress'))) {
    const alike = db
      .selectFrom('events')
      .select('id')
      .where('sandbox', '=', sandbox)
      .where('kind', isEgress ? '=' : '!=', 'egress')
    const dropped = alike.orderBy('id', 'desc').limit(events.length).offset(limits.eventsPerSandbox)
    await db.deleteFrom('events').where('id', 'in', dropped).execute()
  }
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
