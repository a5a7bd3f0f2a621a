import type { MiddlewareHandler } from 'hono'
import { matchedRoutes } from 'hono/route'
import { BerthError } from '../common/errors.ts'
import { type KeyScope, keyScopes, requireScope } from '../control/api-keys.ts'
import type { ApiEnv } from './api.ts'

const guards = new WeakSet<object>()

/** A route's first handler must be one of these. It lets in a key that has any of the scopes. */
export function needs(...anyOf: KeyScope[]): MiddlewareHandler<ApiEnv> {
  const guard: MiddlewareHandler<ApiEnv> = (c, next) => {
    requireScope(c.var.key, anyOf)
    return next()
  }
  guards.add(guard)
  return guard
}

export const READER_SCOPES = ['read', 'sandboxes'] as const
export const OWNER_SCOPES = ['sandboxes'] as const

export const anyKey = needs(...keyScopes)
export const readers = needs(...READER_SCOPES)
export const owners = needs(...OWNER_SCOPES)

/** The last middleware before the routes. One that has forgotten to name a scope serves nobody. */
export const denyByDefault: MiddlewareHandler<ApiEnv> = (c, next) => {
  const route = matchedRoutes(c)[c.req.routeIndex + 1]
  if (route && !guards.has(route.handler)) throw new BerthError('permission_denied', 'no scope allows this route')
  return next()
}
