import { Hono } from 'hono'
import { z } from 'zod'
import type { Log } from '../common/log.ts'
import { parse } from '../common/parse.ts'
import { currentRequestId } from '../common/request-id.ts'
import { type ApiKey, generateApiKey, hashApiKey, keyScopes } from '../control/api-keys.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import { describeTenant, listTenants, setQuotas } from '../control/quotas.ts'
import { type ApiContext, type ApiEnv, bodyOf, queryOf } from './api.ts'
import { anyKey, operatorsOnly } from './permissions.ts'

const Tenant = z.string().regex(/^[a-z0-9][a-z0-9-]{0,62}$/, 'use up to 63 lower-case letters, digits and hyphens')
const NewKey = z.strictObject({
  tenant: Tenant,
  name: z
    .string()
    .regex(/^[^\p{Cc}\p{Cs}]{1,128}$/u, 'use 1 to 128 characters, and no control characters')
    .optional(),
  scopes: z
    .array(z.enum(keyScopes))
    .min(1)
    .default(['sandboxes', 'secrets'])
    .transform((asked) => keyScopes.filter((scope) => asked.includes(scope))),
  expiresAt: z.iso.datetime({ offset: true }).transform(Date.parse).optional(),
})
const KeyFilter = z.strictObject({ tenant: Tenant.optional() })

const quota = (least: number) => z.int32().min(least).nullable().optional()
const QuotaChanges = z.strictObject({
  runningSandboxes: quota(0),
  sandboxes: quota(0),
  snapshots: quota(0),
  requestsPerSecond: quota(1),
})

const keyView = ({ id, tenant, name, scopes, createdAt, expiresAt }: ApiKey) => ({
  id,
  tenant,
  name: name ?? null,
  scopes,
  createdAt: new Date(createdAt),
  expiresAt: expiresAt === undefined ? null : new Date(expiresAt),
})

/** The routes for keys and quotas. */
export function tenantsApi({ db, apiKeys, rates }: ControlPlane, log: Log) {
  const audit = (c: ApiContext, fields: object, what: string) =>
    log.info({ requestId: currentRequestId(), by: c.var.key.id, ...fields }, what)
  const tenantIn = (c: ApiContext) => parse(Tenant, c.req.param('id'), 'tenant')

  return new Hono<ApiEnv>()
    .get('/keys', operatorsOnly, async (c) => c.json((await apiKeys.list(queryOf(c, KeyFilter).tenant)).map(keyView)))
    .post('/keys', operatorsOnly, async (c) => {
      const secret = generateApiKey()
      const key = await apiKeys.add(hashApiKey(secret), await bodyOf(c, NewKey))
      audit(c, { keyId: key.id, tenant: key.tenant, scopes: key.scopes }, 'a key was made')
      return c.json({ ...keyView(key), key: secret }, 201)
    })
    .delete('/keys/:id', operatorsOnly, async (c) => {
      await apiKeys.revoke(c.req.param('id'))
      audit(c, { keyId: c.req.param('id') }, 'a key was revoked')
      return c.body(null, 204)
    })

    .get('/tenant', anyKey, async (c) => c.json(await describeTenant(db, c.var.key.tenant)))
    .get('/tenants', operatorsOnly, async (c) => c.json(await listTenants(db)))
    .get('/tenants/:id', operatorsOnly, async (c) => c.json(await describeTenant(db, tenantIn(c))))
    .patch('/tenants/:id/quotas', operatorsOnly, async (c) => {
      await setQuotas(db, tenantIn(c), await bodyOf(c, QuotaChanges))
      const tenant = await describeTenant(db, tenantIn(c))
      rates.set(tenant.id, tenant.quotas.requestsPerSecond)
      audit(c, { tenant: tenant.id, quotas: tenant.quotas }, 'quotas were set')
      return c.json(tenant)
    })
}
