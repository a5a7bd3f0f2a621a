import type { EventEmitter } from 'node:events'
import { createServer, type IncomingMessage, type Server, type ServerResponse, STATUS_CODES } from 'node:http'
import { createSecureServer, type Http2SecureServer } from 'node:http2'
import type { Duplex } from 'node:stream'
import { getRequestListener } from '@hono/node-server'
import { Hono } from 'hono'
import type { ContentfulStatusCode } from 'hono/utils/http-status'
import type { KeyPair } from '../channels/cluster-network.ts'
import { refuseUpgrade } from '../channels/http-forward.ts'
import { BerthError, hasCode } from '../common/errors.ts'
import { KiB, limits, MINUTE } from '../common/limits.ts'
import type { Log } from '../common/log.ts'
import type { AuthorityKeys } from '../control/certificates.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import type { Router } from '../routing/router.ts'
import type { ApiEnv } from './api.ts'
import { berthApi } from './berth-api.ts'
import { Envd } from './e2b/envd/envd.ts'
import { e2bApi } from './e2b/rest.ts'
import { PortProxy } from './ports/port-proxy.ts'
import { openTunnel } from './ports/tunnel.ts'
import { discardBody } from './request-body.ts'
import { errorBody, reported, sendJson } from './responses.ts'
import { targetOf } from './targets.ts'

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

const HTTP2 = {
  allowHTTP1: true,
  settings: { maxConcurrentStreams: limits.streamsPerSandbox, initialWindowSize: limits.streamWindow },
  maxSessionMemory: 256,
  // A port's answer is passed on even if it repeats a header that should come once.
  strictSingleValueFields: false,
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

/** Some clients offer h2c with every request. A server may pass that over, and answer in HTTP/1.1. */
const needsUpgrade = ({ headers }: IncomingMessage) => headers.upgrade?.toLowerCase() !== 'h2c'

/** Makes an upgraded connection behave as TCP does: each direction ends alone, and a reset is an error. */
function takeOver(client: Duplex, early: Buffer): void {
  client.allowHalfOpen = true
  client.on('error', () => {}).unshift(early)
  // Bun's HTTP server reports a reset as an end that has already destroyed the socket.
  client.on('end', () => client.destroyed && !client.writableEnded && client.emit('error', new Error('reset')))
}

/**
 * The one HTTP port: the REST APIs, and traffic for sandboxes, which bypasses the router library for speed.
 * With a certificate it speaks TLS, and HTTP/2 to clients that offer it.
 */
export function createEdge(parts: EdgeParts, tls: KeyPair | undefined): Server | Http2SecureServer {
  const { control, router, log } = parts
  const errorHandler = () => Response.json(errorBody(malformed('its URL or Host header is not valid')), { status: 400 })
  const rest = getRequestListener(restApi(parts).fetch, { overrideGlobalObjects: false, errorHandler })
  const envd = new Envd(router, control.authority, log)
  const ports = new PortProxy(router)

  async function serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
    try {
      const target = targetOf(request)
      if (target.to === 'agent') await envd.serve(request, response, target)
      else await (target.to === 'port' ? ports.serve(request, response, target) : rest(request, response))
    } catch (error) {
      const body = errorBody(reported(error, log))
      // What follows a request whose framing is in doubt cannot be told from its body.
      response.shouldKeepAlive &&= body.code !== 400
      sendJson(response, body.code, body)
      discardBody(request)
    }
  }

  async function upgrade(request: IncomingMessage, client: Duplex, early: Buffer): Promise<void> {
    try {
      takeOver(client, early)
      const target = targetOf(request)
      await (target.to === 'port'
        ? ports.upgrade(request, client, target)
        : openTunnel(request, client, control, router))
    } catch (error) {
      refuseUpgrade(client, reported(error, log))
    }
  }

  // A transfer or a quiet stream may take as long as it likes. Idle connections outlast every client's pool.
  const patience = { requestTimeout: 0, headersTimeout: MINUTE, keepAliveTimeout: 11 * MINUTE }
  // Keepalives find a client that has vanished without a word, which would otherwise hold its streams for good.
  const options = {
    ...patience,
    keepAlive: true,
    keepAliveInitialDelay: MINUTE,
    maxHeaderSize: limits.headers,
    shouldUpgradeCallback: needsUpgrade,
  }
  const server = tls ? Object.assign(createSecureServer({ ...tls, ...HTTP2 }), options) : createServer(options)
  const events: EventEmitter = server
  events.on('request', serve).on('upgrade', upgrade).on('clientError', refuseConnection)
  return server
}
