import type { ExpressionOrFactory, SqlBool } from 'kysely'
import { BerthError } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import type { Database, Schema } from '../control/store/schema.ts'
import { referTo } from '../control/store/snapshot-references.ts'
import { DEFAULT_TAG, type Entry, splitReference, type TemplateSpec, templateNotFound } from '../control/templates.ts'
import type { Resources } from '../wire/cluster-calls.ts'
import type { BuildParts } from './parts.ts'

/** What a build was asked to make. */
interface Terms {
  tags: string[]
  resources: Resources
  /** For a build of one of Berth's own recipes: a digest of all that goes into it. */
  edition?: string
}

interface Failure {
  message: string
  step: string
}

export interface Build extends Terms {
  id: string
  template: string
  status: Schema['builds']['status']
  /** The template's bare name means this one. */
  isDefault: boolean
  failure: Failure | null
  createdAt: number
}

export const startedBefore = (id: string) => new BerthError('already_exists', `build ${id} has been started before`)

/** Tenants' templates, with their builds and tags. */
export class Catalogue {
  private readonly db: Database

  constructor(private readonly parts: BuildParts) {
    this.db = parts.control.db
  }

  /** A build that waits for its recipe. The template is made if it is new. */
  async register(tenant: string, name: string, terms: Terms): Promise<Build> {
    const template = (await this.parts.control.templates.entry(tenant, name)) ?? (await this.#add(tenant, name))
    if (template.kind !== 'named') {
      const whose = template.isPublic ? "one of the server's templates" : 'one of your snapshots'
      throw new BerthError('invalid_argument', `the name ${name} belongs to ${whose}`)
    }
    const row = { id: crypto.randomUUID(), template: template.id, terms_json: JSON.stringify(terms) }
    await this.db
      .insertInto('builds')
      .values({ ...row, status: 'waiting', kept_from: this.#now(), created_at: this.#now() })
      .execute()
    return this.build(tenant, template.id, row.id)
  }

  async own(tenant: string, name: string): Promise<Entry> {
    const entry = await this.parts.control.templates.entry(tenant, name)
    if (entry?.kind !== 'named') throw templateNotFound(name)
    return entry
  }

  /** Of these templates, the newest first. */
  async builds(templates: string[], id?: string): Promise<Build[]> {
    if (templates.length === 0) return []
    const query = this.db
      .selectFrom('builds')
      .leftJoin('tags', (join) => join.onRef('tags.build', '=', 'builds.id').on('tags.tag', '=', DEFAULT_TAG))
      .selectAll('builds')
      .select('tags.tag')
      .where('builds.template', 'in', templates)
    const rows = await (id ? query.where('id', '=', id) : query).orderBy('builds.created_at', 'desc').execute()
    return rows.map(({ id, template, status, tag, terms_json, failure_json, created_at }) => ({
      ...(JSON.parse(terms_json) as Terms),
      id,
      template,
      status,
      isDefault: tag !== null,
      failure: JSON.parse(failure_json ?? 'null'),
      createdAt: created_at,
    }))
  }

  async build(tenant: string, template: string, id: string): Promise<Build> {
    const [build] = await this.builds([(await this.own(tenant, template)).id], id)
    if (!build) throw new BerthError('not_found', `build ${JSON.stringify(id)} was not found`)
    return build
  }

  async begin(id: string, owner: string): Promise<void> {
    if (!(await this.#advance(this.db, id, 'waiting', { status: 'building', owner }))) throw startedBefore(id)
  }

  /** Its tags move to it in the same transaction. Until then they name the builds that they named. */
  succeed(tenant: string, { id, template, tags }: Build, spec: TemplateSpec) {
    return this.db.transaction().execute(async (tx) => {
      if (!(await this.#advance(tx, id, 'building', { status: 'ready' })))
        throw new BerthError('not_found', 'the template has been deleted')
      const row = { id, tenant, source: template, spec_json: JSON.stringify(spec), created_at: this.#now() }
      const references = await referTo(tx, spec, spec.snapshot)
      await tx
        .insertInto('templates')
        .values({ ...row, ...references, kind: 'build' })
        .execute()
      await this.#tag(tx, template, id, tags)
    })
  }

  async fail(id: string, failure: Failure): Promise<void> {
    await this.#advance(this.db, id, 'building', { status: 'error', failure_json: JSON.stringify(failure) })
  }

  tags(template: string) {
    return this.db.selectFrom('tags').selectAll().where('template', '=', template).orderBy('tag').execute()
  }

  /** Gives more tags to the build that `target` names, and returns its ID. */
  async assignTags(tenant: string, target: string, tags: string[]): Promise<string> {
    await this.own(tenant, splitReference(target)[0])
    const { id, build = '' } = await this.parts.control.templates.get(tenant, target)
    await this.db.transaction().execute((tx) => this.#tag(tx, id, build, tags))
    return build
  }

  async removeTags(tenant: string, name: string, tags: string[]): Promise<void> {
    const { id } = await this.own(tenant, name)
    if (tags.includes(DEFAULT_TAG)) throw new BerthError('invalid_argument', `the tag ${DEFAULT_TAG} can only be moved`)
    await this.#keepUntagged(this.db, id, tags)
    await this.db.deleteFrom('tags').where('template', '=', id).where('tag', 'in', tags).execute()
  }

  /** Builds that no tag names, with their logs. */
  forgetOld(): Promise<void> {
    return this.#forget((is) => is('kept_from', '<', this.#now() - limits.buildCacheKept))
  }

  /** The same for one tenant's that succeeded, whatever their age. */
  forgetUntagged(tenant: string): Promise<void> {
    const own = this.db.selectFrom('templates').select('id').where('tenant', '=', tenant)
    return this.#forget((is) => is('status', '=', 'ready').and('template', 'in', own))
  }

  async #forget(which: ExpressionOrFactory<Schema, 'builds', SqlBool>): Promise<void> {
    const tagged = this.db.selectFrom('tags').select('build')
    await this.db.deleteFrom('builds').where(which).where('id', 'not in', tagged).execute()
    await this.db
      .deleteFrom('templates')
      .where('kind', '=', 'build')
      .where('id', 'not in', this.db.selectFrom('builds').select('id'))
      .where('id', 'not in', tagged)
      .execute()
  }

  async #add(tenant: string, name: string): Promise<Entry> {
    const { control, newId } = this.parts
    if ((await control.templates.list(tenant)).length > limits.templatesPerTenant)
      throw new BerthError('limit_reached', `a tenant can have ${limits.templatesPerTenant} templates; delete one`)
    await this.db
      .insertInto('templates')
      .values({ id: newId(), tenant, alias: name, kind: 'named', spec_json: '{}', created_at: this.#now() })
      .onConflict((conflict) => conflict.doNothing())
      .execute()
    return this.own(tenant, name)
  }

  async #advance(db: Database, id: string, from: Schema['builds']['status'], change: Partial<Schema['builds']>) {
    const update = db.updateTable('builds').set(change).where('id', '=', id).where('status', '=', from)
    return (await update.executeTakeFirst()).numUpdatedRows > 0n
  }

  async #tag(tx: Database, template: string, build: string, tags: string[]): Promise<void> {
    await this.#keepUntagged(tx, template, tags)
    const named = { build, created_at: this.#now() }
    await tx
      .insertInto('tags')
      .values([...new Set(tags)].sort().map((tag) => ({ template, tag, ...named })))
      .onConflict((conflict) => conflict.columns(['template', 'tag']).doUpdateSet(named))
      .execute()
  }

  /** For the builds that are about to lose these tags. */
  async #keepUntagged(db: Database, template: string, tags: string[]): Promise<void> {
    const losers = db.selectFrom('tags').select('build').where('template', '=', template).where('tag', 'in', tags)
    await db.updateTable('builds').set({ kept_from: this.#now() }).where('id', 'in', losers).execute()
  }

  #now(): number {
    return Math.round(this.parts.clock.now())
  }
}
