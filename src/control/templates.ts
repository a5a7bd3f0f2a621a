import type { Selectable } from 'kysely'
import { BerthError } from '../common/errors.ts'
import type { Resources, SnapshotRef } from '../wire/cluster-calls.ts'
import type { Makeup } from './store/sandboxes.ts'
import type { Database, Schema } from './store/schema.ts'

export interface TemplateSpec extends Makeup {
  /** A build's only saves the time of starting. */
  snapshot?: SnapshotRef
}

/** A name or ID that a tenant can see. */
export interface Entry {
  id: string
  alias?: string
  kind: Schema['templates']['kind']
  isPublic: boolean
  source?: string
  createdAt: number
}

/** What sandboxes are made from: the server's image, a build, or a snapshot that a user took. */
export type Template = Entry & TemplateSpec & { build?: string }

export const DEFAULT_TAG = 'default'

/** `name` or `name:tag`. */
export function splitReference(reference: string): [name: string, tag: string | undefined] {
  const at = reference.lastIndexOf(':')
  return at < 0 ? [reference, undefined] : [reference.slice(0, at), reference.slice(at + 1)]
}

export const templateNotFound = (reference: string) =>
  new BerthError('not_found', `template ${JSON.stringify(reference)} was not found`)

interface SnapshotFilter {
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
  kind: row.kind,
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
  entry(tenant: string, name: string): Promise<Entry | undefined> {
    return this.#named(tenant, name)
  }

  /** A built template's tag can also be the ID of one of its builds. */
  async find(tenant: string, reference: string): Promise<Template | undefined> {
    const [name, tag = DEFAULT_TAG] = splitReference(reference)
    const entry = await this.#named(tenant, name)
    if (entry?.kind !== 'named') return tag === DEFAULT_TAG ? entry : undefined
    const tagged = this.db.selectFrom('tags').select('build').where('template', '=', entry.id).where('tag', '=', tag)
    const build = await this.db
      .selectFrom('templates')
      .select(['id', 'spec_json'])
      .where('id', '=', (await tagged.executeTakeFirst())?.build ?? tag)
      .where('kind', '=', 'build')
      .where('source', '=', entry.id)
      .executeTakeFirst()
    return build && { ...entry, ...JSON.parse(build.spec_json), build: build.id }
  }

  async get(tenant: string, reference: string): Promise<Template> {
    const template = await this.find(tenant, reference)
    if (!template && reference === BASE_TEMPLATE) throw new BerthError('unavailable', 'no worker has joined yet')
    if (!template) throw templateNotFound(reference)
    return template
  }

  /** Those that are built, and the server's. */
  async list(tenant: string): Promise<(Entry & Partial<TemplateSpec>)[]> {
    const query = this.#visibleTo(tenant).where('kind', 'in', ['image', 'named'])
    return (await query.orderBy('created_at').orderBy('id').execute()).map(fromRow)
  }

  async listSnapshots(tenant: string, { source, alias, after, limit }: SnapshotFilter): Promise<Template[]> {
    let query = this.db.selectFrom('templates').selectAll().where('tenant', '=', tenant).where('kind', '=', 'snapshot')
    if (source !== undefined) query = query.where('source', '=', source)
    if (alias !== undefined) query = query.where('alias', '=', alias)
    if (after) query = query.where((is) => is(is.refTuple('created_at', 'id'), '<', is.tuple(after.at, after.id)))
    return (await query.orderBy('created_at', 'desc').orderBy('id', 'desc').limit(limit).execute()).map(fromRow)
  }

  /** Sandboxes and snapshots that were made from it keep what they need. */
  async remove(tenant: string, reference: string): Promise<void> {
    const [name, tag = DEFAULT_TAG] = splitReference(reference)
    const entry = await this.entry(tenant, name)
    if (!entry || (tag !== DEFAULT_TAG && entry.kind !== 'named')) throw templateNotFound(reference)
    if (entry.isPublic) throw new BerthError('permission_denied', `template ${entry.id} belongs to the server`)
    if (name !== reference && entry.kind === 'named') {
      throw new BerthError('invalid_argument', `name the template without a tag, or remove only the tag ${tag}`)
    }
    await this.db.transaction().execute(async (tx) => {
      await tx.deleteFrom('templates').where('id', '=', entry.id).execute()
      await tx.deleteFrom('templates').where('kind', '=', 'build').where('source', '=', entry.id).execute()
    })
  }

  #visibleTo(tenant: string) {
    return this.db
      .selectFrom('templates')
      .selectAll()
      .where((is) => is('tenant', '=', tenant).or('tenant', 'is', null))
  }

  async #named(tenant: string, name: string): Promise<Template | undefined> {
    const row = await this.#visibleTo(tenant)
      .where('kind', 'in', ['image', 'snapshot', 'named'])
      .where((is) => is('id', '=', name).or('alias', '=', name))
      .executeTakeFirst()
    return row && fromRow(row)
  }
}
