import { parse } from '../../common/parse.ts'
import { currentRequestId } from '../../common/request-id.ts'
import { type ApiKey, generateApiKey, hashApiKey } from '../../control/api-keys.ts'
import { describeTenant, listTenants, setQuotas } from '../../control/quotas.ts'
import type { ApiContext } from '../api.ts'
import type { EdgeParts } from '../edge.ts'
import { type Handlers, timeView } from './serve.ts'
import { TenantName } from './shapes.ts'

const keyView = ({ id, tenant, name, scopes, createdAt, expiresAt }: ApiKey) => ({
  id,
  tenant,
  name: name ?? null,
  scopes,
  createdAt: timeView(createdAt),
  expiresAt: expiresAt === undefined ? null : timeView(expiresAt),
})

export function tenantHandlers({ control: { db, apiKeys, rates }, log }: EdgeParts) {
  const audit = (c: ApiContext, fields: object, what: string) =>
    log.info({ requestId: currentRequestId(), by: c.var.key.id, ...fields }, what)
  const tenantIn = (c: ApiContext) => parse(TenantName, c.req.param('id'), 'tenant')

  return {
    'GET /key': async (c) => keyView(c.var.key),
    'GET /keys': async (_, { query }) => (await apiKeys.list(query.tenant)).map(keyView),
    'POST /keys': async (c, { body }) => {
      const secret = generateApiKey()
      const key = await apiKeys.add(hashApiKey(secret), body)
      audit(c, { keyId: key.id, tenant: key.tenant, scopes: key.scopes }, 'a key was made')
      return { ...keyView(key), key: secret }
    },
    'DELETE /keys/{id}': async (c) => {
      const keyId = c.req.param('id') ?? ''
      await apiKeys.revoke(keyId)
      audit(c, { keyId }, 'a key was revoked')
    },
    'GET /tenant': (c) => describeTenant(db, c.var.key.tenant),
    'GET /tenants': () => listTenants(db),
    'GET /tenants/{id}': (c) => describeTenant(db, tenantIn(c)),
    'PATCH /tenants/{id}/quotas': async (c, { body }) => {
      await setQuotas(db, tenantIn(c), body)
      const tenant = await describeTenant(db, tenantIn(c))
      rates.set(tenant.id, tenant.quotas.requestsPerSecond)
      audit(c, { tenant: tenant.id, quotas: tenant.quotas }, 'quotas were set')
      return tenant
    },
  } satisfies Partial<Handlers>
}
