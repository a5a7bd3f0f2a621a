import { createServer, type Server, type ServerResponse, STATUS_CODES } from 'node:http'
import type { Duplex } from 'node:stream'
import { getRequestListener } from '@hono/node-server'
import { Hono } from 'hono'
import type { ContentfulStatusCode } from 'hono/utils/http-status'
import { BerthError, hasCode } from '../common/errors.ts'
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
    .route('/berth/v1', berthApi(control, clusterAuthority))
    .route('/', e2bApi(control, domain))
    .notFound((c) => Promise.reject(new BerthError('not_found', `there is no route ${c.req.method} ${c.req.path}`)))
    .onError((error, c) => {
      const body = errorBody(reported(error, log))
      if (body.code === 503) c.header('retry-after', '1')
      return c.json(body, body.code as ContentfulStatusCode)
    })
}

const malformed = (why: string) => new BerthError('invalid_argument', `the request is malformed: ${why}`)

/** Answers what the HTTP parser could not make a request of. */
function refuseConnection(error: Error, socket: Duplex & { _httpMessage?: ServerResponse }): void {
  // An answer must not land in the middle of another.
  if (!socket.writable || socket._httpMessage?.headersSent) return void socket.destroy()
  const body = hasCode(error, 'HPE_HEADER_OVERFLOW')
    ? { ...errorBody(new BerthError('too_large', `the headers are over ${limits.headers / KiB} KiB`)), code: 431 }
    : errorBody(malformed(error.message))
  const head = `HTTP/1.1 ${body.code} ${STATUS_CODES[body.code]}\r\ncontent-type: application/json\r\nconnection: close`
  socket.end(`${head}\r\n\r\n${JSON.stringify(body)}`, () => socket.destroy())
}

/** The one HTTP port: the REST APIs, and traffic for sandboxes, which bypasses the router library for speed. */
export function createEdge(parts: EdgeParts): Server {
  const errorHandler = () => Response.json(errorBody(malformed('its URL or Host header is not valid')), { status: 400 })
  const rest = getRequestListener(restApi(parts).fetch, { overrideGlobalObjects: false, errorHandler })
  const envd = new Envd(parts.router, parts.control.authority, parts.log)
  // A transfer or a quiet stream may take as long as it likes. Idle connections outlast every client's pool.
  const options = { requestTimeout: 0, keepAliveTimeout: 11 * MINUTE, maxHeaderSize: limits.headers }
  return createServer(options, (request, response) => {
    const target = sandboxTargetOf(request)
    void (target ? envd.serve(request, response, target) : rest(request, response))
  }).on('clientError', refuseConnection)
}
