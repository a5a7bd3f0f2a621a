import type { ExpressionBuilder } from 'kysely'
import { BerthError } from '../../common/errors.ts'
import type { BuiltImage, SnapshotRef } from '../../wire/cluster-calls.ts'
import { builtImageOf, type Makeup } from './sandboxes.ts'
import type { Database, Schema } from './schema.ts'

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

/** The same for built images, which their own holds also keep. One query, so that it sees one moment. */
export async function unreferencedImages(db: Database, images: BuiltImage[]): Promise<BuiltImage[]> {
  const [holds, digests] = [images.map(({ hold }) => hold), images.map(({ digest }) => digest)]
  const users = (table: 'templates' | 'sandboxes') =>
    db.selectFrom(table).select('built_image as id').where('built_image', 'in', digests)
  const rows = await users('templates')
    .union(users('sandboxes').where('phase', '!=', 'ended'))
    .union(db.selectFrom('templates').select('id').where('id', 'in', holds))
    .execute()
  const referenced = new Set(rows.map(({ id }) => id))
  return images.filter(({ hold, digest }) => !referenced.has(hold) && !referenced.has(digest))
}

/**
 * For the transaction that adds a reference to a stored snapshot or a built image. One that has lost its last may be
 * being swept. An update that changes nothing locks one reference, so that it lasts until the new one is committed.
 */
export async function requireReferenced(
  tx: Database,
  id: string,
  column: 'snapshot_id' | 'built_image' = 'snapshot_id',
): Promise<void> {
  for (const table of ['templates', 'sandboxes'] as const) {
    const counts = (is: ExpressionBuilder<Schema, typeof table>) =>
      table === 'sandboxes' && column === 'built_image'
        ? is(column, '=', id).and('phase', '!=', 'ended')
        : is(column, '=', id)
    for (;;) {
      const holder = await tx.selectFrom(table).select('id').where(counts).limit(1).executeTakeFirst()
      if (!holder) break
      const lock = tx.updateTable(table).set(column, id).where('id', '=', holder.id).where(counts)
      if ((await lock.executeTakeFirst()).numUpdatedRows > 0n) return
    }
  }
  const what = column === 'snapshot_id' ? `snapshot ${id}` : 'the template'
  throw new BerthError('not_found', `${what} has been deleted`)
}

/** The same for all that a new row needs. Returns the columns that say so. */
export async function referTo(tx: Database, makeup: Makeup, snapshot: SnapshotRef | undefined) {
  if (snapshot) await requireReferenced(tx, snapshot.id)
  if (makeup.isBuilt) await requireReferenced(tx, makeup.image, 'built_image')
  return { snapshot_id: snapshot?.id, built_image: builtImageOf(makeup) }
}
