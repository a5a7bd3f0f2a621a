import { Hono } from 'hono'
import { matchedRoutes } from 'hono/route'
import type { ContentfulStatusCode } from 'hono/utils/http-status'
import { BerthError, retryHeaders } from '../common/errors.ts'
import { type ApiContext, type ApiEnv, authenticated, notBuilt } from './api.ts'
import { buildHandlers } from './berth/builds.ts'
import { clusterHandlers } from './berth/cluster.ts'
import { openApiDocument } from './berth/openapi.ts'
import { sandboxHandlers } from './berth/sandboxes.ts'
import { type Handlers, serveRoutes } from './berth/serve.ts'
import { tenantHandlers } from './berth/tenants.ts'
import { dashboard } from './dashboard.ts'
import { e2bApi } from './e2b/rest.ts'
import type { EdgeParts } from './edge.ts'
import { denyByDefault } from './permissions.ts'
import { noteOn } from './request-log.ts'
import { errorBody, reported } from './responses.ts'

/** Names the request by its route's pattern. Middleware matches every path, and so names nothing. */
function nameRoute(c: ApiContext): void {
  const route = matchedRoutes(c).find(({ path }) => path !== '/*')
  if (route) noteOn(c.env.incoming).route = `${route.method} ${route.path}`
}

/** Every REST route, Berth's own and E2B's. */
export function restApi(parts: EdgeParts) {
  const { control, log } = parts
  const handlers: Handlers = {
    ...sandboxHandlers(parts),
    ...buildHandlers(parts),
    ...clusterHandlers(parts),
    ...tenantHandlers(parts),
    'GET /openapi.json': async () => openApiDocument(),
  }
  const { open, keyed } = serveRoutes(handlers)
  return (
    new Hono<ApiEnv>()
      .use((c, next) => {
        nameRoute(c)
        return next()
      })
      .route('/', open)
      .route('/', dashboard(parts.dashboard))
      .get('/health', async (c) => c.json(await handlers['GET /health'](c, { query: undefined, body: undefined })))
      // The volume client has a token of its own, and no API key.
      .all('/volumecontent/*', () => Promise.reject(notBuilt('volumes')))
      .use(async (c, next) => {
        c.set('key', await authenticated(c.env.incoming, control))
        await next()
      }, denyByDefault)
      .route('/', keyed)
      .route('/', e2bApi(parts))
      .notFound((c) => Promise.reject(new BerthError('not_found', `there is no route ${c.req.method} ${c.req.path}`)))
      .onError((cause, c) => {
        const error = reported(cause, c.env.incoming, log)
        const body = errorBody(error)
        return c.json(body, body.code as ContentfulStatusCode, retryHeaders(error))
      })
  )
}
