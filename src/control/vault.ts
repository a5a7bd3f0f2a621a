import type { Selectable } from 'kysely'
import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import type { Signer } from './signer.ts'
import type { Database, Schema } from './store/schema.ts'

/** All that can be read back: a value goes only to a gateway. */
export interface SecretInfo {
  id: string
  name: string
  version: number
  metadata: Record<string, string>
  createdAt: number
  updatedAt: number
}

const PLACEHOLDER = /\$\{e2b\.secrets\.([^{}]+)\}/g

export const secretsNamedIn = (text: string) => [...text.matchAll(PLACEHOLDER)].map(([, name = '']) => name)

const infoOf = (row: Selectable<Schema['secrets']>): SecretInfo => ({
  id: row.id,
  name: row.name,
  version: row.version,
  metadata: JSON.parse(row.metadata_json),
  createdAt: row.created_at,
  updatedAt: row.updated_at,
})

/** Tenants' secrets, encrypted at rest. */
export class Vault {
  constructor(
    private readonly db: Database,
    private readonly signer: Pick<Signer, 'seal' | 'unseal'>,
    private readonly clock: Clock,
    private readonly newId: () => string,
  ) {}

  async create(tenant: string, name: string, value: string, metadata: Record<string, string>): Promise<SecretInfo> {
    const { held } = await this.db
      .selectFrom('secrets')
      .select(this.db.fn.countAll().as('held'))
      .where('tenant', '=', tenant)
      .executeTakeFirstOrThrow()
    if (Number(held) >= limits.secretsPerTenant)
      throw new BerthError('limit_reached', `a tenant can have ${limits.secretsPerTenant} secrets`)
    const now = Math.round(this.clock.now())
    const row = await this.db
      .insertInto('secrets')
      .values({
        ...{
          id: `sec_${this.newId()}`,
          tenant,
          name: name.toLowerCase(),
          version: 1,
          created_at: now,
          updated_at: now,
        },
        sealed: this.signer.seal(value, tenant),
        metadata_json: JSON.stringify(metadata),
      })
      .onConflict((conflict) => conflict.doNothing())
      .returningAll()
      .executeTakeFirst()
    if (!row) throw new BerthError('already_exists', `there is already a secret named ${name}`)
    return infoOf(row)
  }

  async update(
    tenant: string,
    reference: string,
    value: string,
    metadata?: Record<string, string>,
  ): Promise<SecretInfo> {
    const { id } = await this.#find(tenant, reference)
    const changes = { sealed: this.signer.seal(value, tenant), metadata_json: metadata && JSON.stringify(metadata) }
    await this.db
      .updateTable('secrets')
      .set((to) => ({ ...changes, version: to('version', '+', 1), updated_at: Math.round(this.clock.now()) }))
      .where('id', '=', id)
      .execute()
    return this.get(tenant, id)
  }

  /** By ID or name. */
  async get(tenant: string, reference: string): Promise<SecretInfo> {
    return infoOf(await this.#find(tenant, reference))
  }

  async list(tenant: string, limit: number, after?: { at: number; id: string }): Promise<SecretInfo[]> {
    let query = this.db.selectFrom('secrets').selectAll().where('tenant', '=', tenant)
    if (after) query = query.where((is) => is(is.refTuple('created_at', 'id'), '<', is.tuple(after.at, after.id)))
    return (await query.orderBy('created_at', 'desc').orderBy('id', 'desc').limit(limit).execute()).map(infoOf)
  }

  async remove(tenant: string, reference: string): Promise<void> {
    await this.db
      .deleteFrom('secrets')
      .where('id', '=', (await this.#find(tenant, reference)).id)
      .execute()
  }

  /** Puts each secret's value in place of its placeholder. Fails if one is missing. */
  async fill(tenant: string, text: string): Promise<string> {
    const values = new Map<string, string>()
    for (const name of secretsNamedIn(text))
      values.set(name, this.signer.unseal((await this.#find(tenant, name)).sealed, tenant))
    return text.replace(PLACEHOLDER, (_, name) => values.get(name) ?? '')
  }

  async #find(tenant: string, reference: string) {
    const row = await this.db
      .selectFrom('secrets')
      .selectAll()
      .where('tenant', '=', tenant)
      .where((is) => is('id', '=', reference).or('name', '=', reference.toLowerCase()))
      .executeTakeFirst()
    if (!row) throw new BerthError('not_found', `secret ${JSON.stringify(reference)} was not found`)
    return row
  }
}
