import { Hono } from 'hono'
import { matchedRoutes } from 'hono/route'
import type { ContentfulStatusCode } from 'hono/utils/http-status'
import { BerthError, retryHeaders } from '../common/errors.ts'
import { type ApiContext, type ApiEnv, authenticated, notBuilt } from './api.ts'
import { berthApi } from './berth-api.ts'
import { e2bApi } from './e2b/rest.ts'
import { receiveUpload, UPLOAD_PATH } from './e2b/templates.ts'
import type { EdgeParts } from './edge.ts'
import { metricsApi } from './metrics-api.ts'
import { denyByDefault } from './permissions.ts'
import { noteOn } from './request-log.ts'
import { errorBody, reported } from './responses.ts'
import { tenantsApi } from './tenants-api.ts'

/** Names the request by its route's pattern. Middleware matches every path, and so names nothing. */
function nameRoute(c: ApiContext): void {
  const route = matchedRoutes(c).find(({ path }) => path !== '/*')
  if (route) noteOn(c.env.incoming).route = `${route.method} ${route.path}`
}

/** Every REST route, Berth's own and E2B's. */
export function restApi(parts: EdgeParts) {
  const { control, builds, keyring, isReady, log, meter } = parts
  return (
    new Hono<ApiEnv>()
      .use((c, next) => {
        nameRoute(c)
        return next()
      })
      .on('GET', ['/berth/v1/health', '/health'], async (c) => {
        if (!(await isReady())) throw new BerthError('unavailable', 'no worker can take a sandbox')
        return c.json({ status: 'ready' })
      })
      // A build's files come with the permit in their URL, and no API key.
      .put(`${UPLOAD_PATH}/:hash`, async (c) => {
        const hash = c.req.param('hash')
        return receiveUpload(c, builds, await builds.uploads.tenantOf(c.req.query('permit') ?? '', hash), hash)
      })
      // The volume client has a token of its own, and no API key.
      .all('/volumecontent/*', () => Promise.reject(notBuilt('volumes')))
      .use(async (c, next) => {
        c.set('key', await authenticated(c.env.incoming, control))
        await next()
      }, denyByDefault)
      .route('/berth/v1', berthApi(control, keyring))
      .route('/berth/v1', tenantsApi(control, log))
      .route('/berth/v1', metricsApi(control, meter))
      .route('/', e2bApi(parts))
      .notFound((c) => Promise.reject(new BerthError('not_found', `there is no route ${c.req.method} ${c.req.path}`)))
      .onError((cause, c) => {
        const error = reported(cause, c.env.incoming, log)
        const body = errorBody(error)
        return c.json(body, body.code as ContentfulStatusCode, retryHeaders(error))
      })
  )
}
