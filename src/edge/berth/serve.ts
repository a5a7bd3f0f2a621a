import { Hono } from 'hono'
import { METRICS_TYPE } from '../../common/meter.ts'
import { type ApiContext, type ApiEnv, bodyOf, queryOf } from '../api.ts'
import { needs } from '../permissions.ts'
import { type Answer, type Part, type RouteName, routeList } from './routes.ts'

export type Handlers = {
  [Name in RouteName]: (
    c: ApiContext,
    request: { query: Part<Name, 'query', 'output'>; body: Part<Name, 'body', 'output'> },
  ) => Promise<Answer<Name>>
}

type AnyHandler = (c: ApiContext, request: object) => Promise<unknown>

/** Berth's own routes, as two apps: those that ask for no key, and those that come after authentication. */
export function serveRoutes(handlers: Handlers) {
  const [open, keyed] = [new Hono<ApiEnv>(), new Hono<ApiEnv>()]
  for (const { name, method, path, scopes, query, body, answer, status, upgrade } of routeList) {
    if (upgrade) continue
    const serve = async (c: ApiContext) => {
      const request = { query: query && queryOf(c, query), body: typeof body === 'object' && (await bodyOf(c, body)) }
      const result = await (handlers[name as RouteName] as AnyHandler)(c, request)
      if (answer === 'metrics') return c.text(result as string, 200, { 'content-type': METRICS_TYPE })
      return answer ? c.json(result, status) : c.body(null, 204)
    }
    const pattern = path.replaceAll(/\{(\w+)\}/g, ':$1')
    if (scopes.length === 0) open.on(method, pattern, serve)
    else keyed.on(method, pattern, needs(...scopes), serve)
  }
  return { open, keyed }
}

export const timeView = (at: number) => new Date(at).toISOString()
