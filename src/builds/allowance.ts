import type { ExpressionBuilder } from 'kysely'
import { BerthError } from '../common/errors.ts'
import { MiB } from '../common/limits.ts'
import type { Database, Schema } from '../control/store/schema.ts'
import type { BuildParts } from './parts.ts'

/** Whether anything refers to a product. Of the cache, every step counts, or only the one that is named. */
function isInUse({ exists, selectFrom, or }: ExpressionBuilder<Schema, 'build_products'>, onlyStep?: string) {
  const templates = selectFrom('templates')
    .select('templates.id')
    .$if(onlyStep !== undefined, (all) =>
      all.where((is) => is('kind', '!=', 'layer').or('templates.id', '=', onlyStep ?? '')),
    )
  const sandboxes = selectFrom('sandboxes').select('sandboxes.id').where('phase', '!=', 'ended')
  return or([
    exists(templates.whereRef('snapshot_id', '=', 'build_products.id')),
    exists(templates.whereRef('built_image', '=', 'build_products.id')),
    exists(sandboxes.whereRef('built_image', '=', 'build_products.id')),
  ])
}

async function usage(db: Database, tenant: string, onlyStep?: string): Promise<number> {
  const products = db.selectFrom('build_products').where('tenant', '=', tenant)
  const sums = await products
    .where((is) => isInUse(is, onlyStep))
    .select(db.fn.sum('size').as('bytes'))
    .unionAll(db.selectFrom('uploads').where('tenant', '=', tenant).select(db.fn.sum('size').as('bytes')))
    .execute()
  return sums.reduce((total, { bytes }) => total + Number(bytes), 0)
}

/**
 * Holds a tenant's uploads, cache and built images to their bound. Call it once the addition is in the database, so
 * that of two that race, one sees the other. If emptying the cache makes room, all goes but the step `newest`: a step
 * is charged only for what it adds to the one before, so they cannot go one at a time.
 */
export async function requireRoom(
  { control: { db }, storeMiB }: BuildParts,
  tenant: string,
  newest = '',
): Promise<void> {
  if ((await usage(db, tenant)) <= storeMiB * MiB) return
  const needed = Math.ceil((await usage(db, tenant, newest)) / MiB)
  if (needed > storeMiB) {
    throw new BerthError(
      'disk_full',
      `tenant ${tenant}'s uploads and built images would take ${needed} MiB, and --build-store-mib allows ${storeMiB}; ` +
        'delete a template, or drop uploads and old builds with DELETE /berth/v1/build-cache',
    )
  }
  const cache = db.deleteFrom('templates').where('tenant', '=', tenant).where('kind', '=', 'layer')
  await cache.where('id', '!=', newest).execute()
}

/** Nothing can refer again to one that has lost its last reference. */
export async function forgetUnusedProducts(db: Database): Promise<void> {
  await db
    .deleteFrom('build_products')
    .where((is) => is.not(isInUse(is)))
    .execute()
}
