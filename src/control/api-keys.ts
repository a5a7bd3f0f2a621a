import { createHash, randomBytes } from 'node:crypto'
import type { Selectable } from 'kysely'
import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import type { RequestRates } from './request-rates.ts'
import type { Database, Schema } from './store/schema.ts'

/** No scope includes another. docs/api.md says what each allows. */
export const keyScopes = ['read', 'sandboxes', 'secrets', 'metrics', 'operator'] as const
export type KeyScope = (typeof keyScopes)[number]

interface KeyTerms {
  tenant: string
  scopes: readonly KeyScope[]
  name?: string
  expiresAt?: number
}

export interface ApiKey extends KeyTerms {
  id: string
  createdAt: number
}

/** The terms of the key in the server's own settings. */
export const FIRST_KEY: KeyTerms = { tenant: 'default', scopes: keyScopes }

/** Older E2B clients insist on this shape. */
export const generateApiKey = () => `e2b_${randomBytes(20).toString('hex')}`

/** Keys are 160 random bits, so a fast hash is enough. */
export const hashApiKey = (key: string) => createHash('sha256').update(key).digest('hex')

export function requireScope({ scopes }: ApiKey, anyOf: readonly KeyScope[]): void {
  if (anyOf.some((scope) => scopes.includes(scope))) return
  throw new BerthError('permission_denied', `this needs an API key with the scope ${anyOf.join(' or ')}`)
}

const fromRow = (row: Selectable<Schema['api_keys']>): ApiKey => ({
  id: row.id,
  tenant: row.tenant,
  name: row.name ?? undefined,
  scopes: JSON.parse(row.scopes_json),
  createdAt: row.created_at,
  expiresAt: row.expires_at ?? undefined,
})

export class ApiKeys {
  constructor(
    private readonly db: Database,
    private readonly clock: Clock,
    private readonly rates: RequestRates,
  ) {}

  /** Makes the tenant too, if it is new. A hash that is already known, even a revoked one, is left as it is. */
  async add(hash: string, terms: KeyTerms): Promise<ApiKey> {
    const { tenant, scopes, name, expiresAt } = terms
    const created_at = this.#now()
    if (expiresAt !== undefined && expiresAt <= created_at)
      throw new BerthError('invalid_argument', 'expiresAt has already passed')
    const id = hashApiKey(hash).slice(0, 16)
    const row = { id, tenant, hash, name, scopes_json: JSON.stringify(scopes), created_at, expires_at: expiresAt }
    await this.db.transaction().execute(async (tx) => {
      const tenants = tx.insertInto('tenants').values({ id: tenant, created_at })
      await tenants.onConflict((conflict) => conflict.doNothing()).execute()
      const keys = tx.insertInto('api_keys').values(row)
      await keys.onConflict((conflict) => conflict.doNothing()).execute()
    })
    return { ...terms, id, createdAt: created_at }
  }

  async authenticate(secret: string | undefined): Promise<ApiKey> {
    if (!secret) throw new BerthError('unauthenticated', 'send an API key in the X-API-Key header')
    const key = await this.#valid('hash', hashApiKey(secret))
    if (!key) throw new BerthError('unauthenticated', 'the API key is unknown, has expired or has been revoked')
    return key
  }

  /** Undefined once it has expired or been revoked. */
  findValid(id: string): Promise<ApiKey | undefined> {
    return this.#valid('id', id)
  }

  /** Those that have expired are listed until they are revoked. */
  async list(tenant?: string): Promise<ApiKey[]> {
    const all = this.db.selectFrom('api_keys').selectAll().where('revoked_at', 'is', null).orderBy('created_at')
    return (await (tenant === undefined ? all : all.where('tenant', '=', tenant)).execute()).map(fromRow)
  }

  async revoke(id: string): Promise<void> {
    const { numUpdatedRows } = await this.db
      .updateTable('api_keys')
      .set({ revoked_at: this.#now() })
      .where('id', '=', id)
      .where('revoked_at', 'is', null)
      .executeTakeFirst()
    if (!numUpdatedRows) throw new BerthError('not_found', `there is no key with ID ${JSON.stringify(id)}`)
  }

  /** The tenant's request rate comes with the key, so that enforcing it needs no query of its own. */
  async #valid(by: 'id' | 'hash', value: string): Promise<ApiKey | undefined> {
    const row = await this.db
      .selectFrom('api_keys')
      .innerJoin('tenants', 'tenants.id', 'api_keys.tenant')
      .selectAll('api_keys')
      .select('requests_per_second')
      .where(`api_keys.${by}`, '=', value)
      .executeTakeFirst()
    if (!row || row.revoked_at !== null || (row.expires_at ?? Infinity) <= this.#now()) return undefined
    this.rates.set(row.tenant, row.requests_per_second)
    return fromRow(row)
  }

  #now(): number {
    return Math.round(this.clock.now())
  }
}
