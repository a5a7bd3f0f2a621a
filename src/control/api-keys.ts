import { createHash, randomBytes } from 'node:crypto'
import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import type { Database } from './store/schema.ts'

export interface ApiKey {
  id: string
  tenant: string
  operator: boolean
}

export const FIRST_TENANT = 'default'

/** Older E2B clients insist on this shape. */
export const generateApiKey = () => `e2b_${randomBytes(20).toString('hex')}`

/** Keys are 160 random bits, so a fast hash is enough. */
export const hashApiKey = (key: string) => createHash('sha256').update(key).digest('hex')

export class ApiKeys {
  constructor(
    private readonly db: Database,
    private readonly clock: Clock,
  ) {}

  /** Makes the tenant too, if it is new. A hash that is already known, even a revoked one, is left as it is. */
  async register(hash: string, tenant: string, operator: boolean): Promise<ApiKey> {
    const created_at = Math.round(this.clock.now())
    const id = hashApiKey(hash).slice(0, 16)
    await this.db.transaction().execute(async (tx) => {
      const tenants = tx.insertInto('tenants').values({ id: tenant, created_at })
      await tenants.onConflict((conflict) => conflict.doNothing()).execute()
      const keys = tx.insertInto('api_keys').values({ id, tenant, hash, operator: Number(operator), created_at })
      await keys.onConflict((conflict) => conflict.doNothing()).execute()
    })
    return { id, tenant, operator }
  }

  async authenticate(key: string | undefined): Promise<ApiKey> {
    if (!key) throw new BerthError('unauthenticated', 'send an API key in the X-API-Key header')
    const row = await this.#valid().where('hash', '=', hashApiKey(key)).executeTakeFirst()
    if (!row) throw new BerthError('unauthenticated', 'the API key is unknown or has been revoked')
    return { ...row, operator: row.operator === 1 }
  }

  async isValid(id: string): Promise<boolean> {
    return Boolean(await this.#valid().where('id', '=', id).executeTakeFirst())
  }

  async list(): Promise<ApiKey[]> {
    return (await this.#valid().orderBy('created_at').execute()).map((row) => ({
      ...row,
      operator: row.operator === 1,
    }))
  }

  async revoke(id: string): Promise<void> {
    if (!(await this.isValid(id))) throw new BerthError('not_found', `there is no key with ID ${JSON.stringify(id)}`)
    await this.db
      .updateTable('api_keys')
      .set({ revoked_at: Math.round(this.clock.now()) })
      .where('id', '=', id)
      .execute()
  }

  #valid() {
    return this.db.selectFrom('api_keys').select(['id', 'tenant', 'operator']).where('revoked_at', 'is', null)
  }
}
