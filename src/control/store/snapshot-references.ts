import { BerthError } from '../../common/errors.ts'
import type { Database } from './schema.ts'

/** Those of these snapshots that no sandbox, template or hold refers to. */
export async function unreferenced(db: Database, ids: string[]): Promise<string[]> {
  const rows = await db
    .selectFrom('sandboxes')
    .select('snapshot_id as id')
    .where('snapshot_id', 'in', ids)
    .union(db.selectFrom('sandboxes').select('pending_snapshot_id as id').where('pending_snapshot_id', 'in', ids))
    .union(db.selectFrom('templates').select('snapshot_id as id').where('snapshot_id', 'in', ids))
    .execute()
  const referenced = new Set(rows.map(({ id }) => id))
  return ids.filter((id) => !referenced.has(id))
}

/**
 * For the transaction that adds a reference to a stored snapshot. One that has lost its last may be being swept. An
 * update that changes nothing locks one reference, so that it lasts until the new one is committed.
 */
export async function requireReferenced(tx: Database, id: string): Promise<void> {
  for (const table of ['templates', 'sandboxes'] as const) {
    for (;;) {
      const holder = await tx.selectFrom(table).select('id').where('snapshot_id', '=', id).limit(1).executeTakeFirst()
      if (!holder) break
      const lock = tx
        .updateTable(table)
        .set({ snapshot_id: id })
        .where('id', '=', holder.id)
        .where('snapshot_id', '=', id)
      if ((await lock.executeTakeFirst()).numUpdatedRows > 0n) return
    }
  }
  throw new BerthError('not_found', `snapshot ${id} has been deleted`)
}
