import type { EventEmitter } from 'node:events'
import type { IncomingMessage, ServerResponse } from 'node:http'
import type { Duplex } from 'node:stream'
import { getRequestListener } from '@hono/node-server'
import { Hono } from 'hono'
import type { ContentfulStatusCode } from 'hono/utils/http-status'
import type { KeyPair } from '../channels/cluster-network.ts'
import { refuseUpgrade } from '../channels/http-forward.ts'
import { BerthError } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import type { AuthorityKeys } from '../control/certificates.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import type { Router } from '../routing/router.ts'
import type { ApiEnv } from './api.ts'
import { berthApi } from './berth-api.ts'
import { Envd } from './e2b/envd/envd.ts'
import { e2bApi } from './e2b/rest.ts'
import { createHttpServer, malformed } from './http-server.ts'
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

/** Makes an upgraded connection behave as TCP does: each direction ends alone, and a reset is an error. */
function takeOver(client: Duplex, early: Buffer): void {
  client.allowHalfOpen = true
  client.on('error', () => {}).unshift(early)
  // Bun's HTTP server reports a reset as an end that has already destroyed the socket.
  client.on('end', () => client.destroyed && !client.writableEnded && client.emit('error', new Error('reset')))
}

/** The one HTTP port: the REST APIs, and traffic for sandboxes, which bypasses the router library for speed. */
export function createEdge(parts: EdgeParts, tls: KeyPair | undefined) {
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

  const server = createHttpServer(tls)
  const events: EventEmitter = server
  events.on('request', serve).on('upgrade', upgrade)
  return server
}
