import type { Selectable } from 'kysely'
import { BerthError } from '../common/errors.ts'
import type { Resources, SnapshotRef } from '../wire/cluster-calls.ts'
import type { Database, Schema } from './store/schema.ts'

export interface TemplateSpec {
  image: string
  resources: Resources
  env: Record<string, string>
  snapshot?: SnapshotRef
}

/** What sandboxes are made from: an image, or a snapshot that a user took. */
export interface Template extends TemplateSpec {
  id: string
  alias?: string
  isPublic: boolean
  source?: string
  createdAt: number
}

export interface SnapshotFilter {
  source?: string
  alias?: string
  after?: { at: number; id: string }
  limit: number
}

export const BASE_TEMPLATE = 'base'

const fromRow = (row: Selectable<Schema['templates']>): Template => ({
  ...(JSON.parse(row.spec_json) as TemplateSpec),
  id: row.id,
  alias: row.alias ?? undefined,
  isPublic: row.tenant === null,
  source: row.source ?? undefined,
  createdAt: row.created_at,
})

export class Templates {
  constructor(private readonly db: Database) {}

  /** Without an image, it keeps the one it has. Sandboxes and snapshots keep the image that they were made from. */
  async installBase(
    { image, resources }: { image?: string; resources: Resources },
    now: number,
    db = this.db,
  ): Promise<void> {
    const known = await db.selectFrom('templates').selectAll().where('id', '=', BASE_TEMPLATE).executeTakeFirst()
    const spec = { image: image ?? (known && fromRow(known).image), resources, env: {} }
    const spec_json = JSON.stringify(spec)
    if (!spec.image || spec_json === known?.spec_json) return
    await db
      .insertInto('templates')
      .values({ id: BASE_TEMPLATE, alias: BASE_TEMPLATE, kind: 'image', spec_json, created_at: Math.round(now) })
      .onConflict((conflict) => conflict.doNothing())
      .execute()
    await db.updateTable('templates').set({ spec_json }).where('id', '=', BASE_TEMPLATE).execute()
  }

  /** By ID or alias. Another tenant's are absent. */
  async find(tenant: string, reference: string): Promise<Template | undefined> {
    const name = reference.replace(/:default$/, '')
    const row = await this.db
      .selectFrom('templates')
      .selectAll()
      .where('kind', 'in', ['image', 'snapshot'])
      .where((is) => is('tenant', '=', tenant).or('tenant', 'is', null))
      .where((is) => is('id', '=', name).or('alias', '=', name))
      .executeTakeFirst()
    return row && fromRow(row)
  }

  async get(tenant: string, reference: string): Promise<Template> {
    const template = await this.find(tenant, reference)
    if (!template && reference === BASE_TEMPLATE) throw new BerthError('unavailable', 'no worker has joined yet')
    if (!template) throw new BerthError('not_found', `template ${JSON.stringify(reference)} was not found`)
    return template
  }

  async listSnapshots(tenant: string, { source, alias, after, limit }: SnapshotFilter): Promise<Template[]> {
    let query = this.db.selectFrom('templates').selectAll().where('tenant', '=', tenant).where('kind', '=', 'snapshot')
    if (source !== undefined) query = query.where('source', '=', source)
    if (alias !== undefined) query = query.where('alias', '=', alias)
    if (after) query = query.where((is) => is(is.refTuple('created_at', 'id'), '<', is.tuple(after.at, after.id)))
    return (await query.orderBy('created_at', 'desc').orderBy('id', 'desc').limit(limit).execute()).map(fromRow)
  }

  /** Sandboxes made from it are not affected. */
  async remove(tenant: string, reference: string): Promise<void> {
    const template = await this.get(tenant, reference)
    if (template.isPublic) throw new BerthError('permission_denied', `template ${template.id} belongs to the server`)
    await this.db.deleteFrom('templates').where('id', '=', template.id).execute()
  }
}
