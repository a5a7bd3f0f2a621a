import type { IncomingMessage } from 'node:http'
import type { HttpBindings } from '@hono/node-server'
import type { Context } from 'hono'
import type { z } from 'zod'
import { BerthError } from '../common/errors.ts'
import { KiB, limits } from '../common/limits.ts'
import { parse, parseJson } from '../common/parse.ts'
import { type ApiKey, requireScope } from '../control/api-keys.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import { notFound } from '../control/lifecycle/ledger.ts'
import { findSandbox, type Sandbox } from '../control/store/sandboxes.ts'
import { readBody } from './request-body.ts'
import { noteOn } from './request-log.ts'

// What the REST routes share, Berth's own and E2B's.

export type ApiEnv = { Bindings: HttpBindings; Variables: { key: ApiKey } }
export type ApiContext = Context<ApiEnv>

/** Counts the request against its tenant's rate. Operators are spared, so that they can always lift one. */
export async function authenticated(
  request: IncomingMessage,
  { apiKeys, rates }: ControlPlane,
  secret = request.headers['x-api-key']?.toString(),
): Promise<ApiKey> {
  const key = await apiKeys.authenticate(secret)
  Object.assign(noteOn(request), { tenant: key.tenant, keyId: key.id })
  if (!key.scopes.includes('operator')) rates.take(key.tenant)
  return key
}

/** An empty body counts as `{}`, as E2B's clients send none when they have no options. */
export async function bodyOf<T>(c: ApiContext, schema: z.ZodType<T>): Promise<T> {
  const bytes = await readBody(c.env.incoming, limits.restBody, `the body is over ${limits.restBody / KiB} KiB`)
  return parse(schema, bytes.length === 0 ? {} : parseJson(bytes, 'the request body'), 'request')
}

export const queryOf = <T>(c: ApiContext, schema: z.ZodType<T>): T => parse(schema, c.req.query(), 'query')

/** Another tenant's sandbox looks absent. */
async function tenantsSandbox(
  { db }: ControlPlane,
  tenant: string,
  id: string,
  { evenEnded = false, evenPulling = false } = {},
): Promise<Sandbox> {
  const sandbox = await findSandbox(db, id)
  if (sandbox?.tenant !== tenant || (sandbox.state.phase.name === 'ended' && !evenEnded)) throw notFound(id)
  if (sandbox.spec.hostPort && !evenPulling)
    throw new BerthError('permission_denied', `sandbox ${id} pulls an image for a build, and can only be killed`)
  return sandbox
}

/** The sandbox that the path names. */
export async function ownSandbox(c: ApiContext, control: ControlPlane, options?: Parameters<typeof tenantsSandbox>[3]) {
  const sandbox = await tenantsSandbox(control, c.var.key.tenant, c.req.param('id') ?? '', options)
  noteOn(c.env.incoming).sandbox = sandbox.id
  return sandbox
}

/** For an upgraded connection: the sandbox's owner, as a caller of operations. */
export async function callerFor(request: IncomingMessage, control: ControlPlane, id: string, secret?: string) {
  const key = await authenticated(request, control, secret)
  requireScope(key, ['sandboxes'])
  const sandbox = (await tenantsSandbox(control, key.tenant, id)).id
  const { requestId } = Object.assign(noteOn(request), { sandbox })
  return { sandbox, token: await control.authority.issueToken(sandbox, key.id), requestId }
}

export const notBuilt = (feature: string) => new BerthError('unimplemented', `Berth does not support ${feature}`)
