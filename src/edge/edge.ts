import { createServer, type Server } from 'node:http'
import { getRequestListener } from '@hono/node-server'
import { Hono } from 'hono'
import { bodyLimit } from 'hono/body-limit'
import type { ContentfulStatusCode } from 'hono/utils/http-status'
import { BerthError } from '../common/errors.ts'
import { KiB, limits, MINUTE } from '../common/limits.ts'
import type { Log } from '../common/log.ts'
import type { AuthorityKeys } from '../control/certificates.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import type { Router } from '../routing/router.ts'
import type { ApiEnv } from './api.ts'
import { berthApi } from './berth-api.ts'
import { Envd, sandboxTargetOf } from './e2b/envd/envd.ts'
import { e2bApi } from './e2b/rest.ts'
import { errorBody, reported } from './responses.ts'

export interface EdgeParts {
  control: ControlPlane
  router: Router
  clusterAuthority: AuthorityKeys
  /** The host, and port if any, under which clients reach this server. Asked once it listens. */
  domain(): string
  isReady(): Promise<boolean>
  log: Log
}

function restApi({ control, clusterAuthority, domain, isReady, log }: EdgeParts) {
  const oversized = () => Promise.reject(new BerthError('too_large', `the body is over ${limits.restBody / KiB} KiB`))
  return new Hono<ApiEnv>()
    .on('GET', ['/berth/v1/health', '/health'], async (c) => {
      if (!(await isReady())) throw new BerthError('unavailable', 'no worker can take a sandbox')
      return c.json({ status: 'ready' })
    })
    .use(async (c, next) => {
      // The volume client has a token of its own, and no API key.
      if (!c.req.path.startsWith('/volumecontent'))
        c.set('key', await control.apiKeys.authenticate(c.req.header('x-api-key')))
      await next()
    })
    .use(bodyLimit({ maxSize: limits.restBody, onError: oversized }))
    .route('/berth/v1', berthApi(control, clusterAuthority))
    .route('/', e2bApi(control, domain))
    .notFound((c) => Promise.reject(new BerthError('not_found', `there is no route ${c.req.method} ${c.req.path}`)))
    .onError((error, c) => {
      const body = errorBody(reported(error, log))
      if (body.code === 503) c.header('retry-after', '1')
      return c.json(body, body.code as ContentfulStatusCode)
    })
}

/** The one HTTP port: the REST APIs, and traffic for sandboxes, which bypasses the router library for speed. */
export function createEdge(parts: EdgeParts): Server {
  const rest = getRequestListener(restApi(parts).fetch, { overrideGlobalObjects: false })
  const envd = new Envd(parts.router, parts.control.authority, parts.log)
  // A transfer or a quiet stream may take as long as it likes. Idle connections outlast every client's pool.
  const options = { requestTimeout: 0, keepAliveTimeout: 11 * MINUTE, maxHeaderSize: limits.headers }
  return createServer(options, (request, response) => {
    const target = sandboxTargetOf(request)
    void (target ? envd.serve(request, response, target) : rest(request, response))
  })
}
