import type { EventEmitter } from 'node:events'
import type { IncomingMessage, ServerResponse } from 'node:http'
import type { Duplex } from 'node:stream'
import { getRequestListener } from '@hono/node-server'
import type { Builds } from '../builds/builds.ts'
import type { KeyPair } from '../channels/cluster-network.ts'
import { refuseUpgrade } from '../channels/http-forward.ts'
import { errorCodes, retryHeaders } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import type { Meter } from '../common/meter.ts'
import { forRequest, REQUEST_ID_HEADER } from '../common/request-id.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import { measureFleet } from '../control/fleet-gauges.ts'
import type { Keyring } from '../control/keyring.ts'
import type { Router } from '../routing/router.ts'
import { openProcessSocket, PROCESS_PATH } from './berth/process-socket.ts'
import type { DashboardFiles } from './dashboard.ts'
import { Envd } from './e2b/envd/envd.ts'
import { createHttpServer, malformed } from './http-server.ts'
import { PortProxy } from './ports/port-proxy.ts'
import { openTunnel } from './ports/tunnel.ts'
import { discardBody } from './request-body.ts'
import { noteOn, observe, UNANSWERED } from './request-log.ts'
import { errorBody, reported, sendError } from './responses.ts'
import { restApi } from './rest-api.ts'
import { targetOf } from './targets.ts'

export interface EdgeParts {
  control: ControlPlane
  router: Router
  builds: Builds
  keyring: Keyring
  dashboard: Promise<DashboardFiles>
  /** The host, and port if any, under which clients reach this server. Asked once it listens. */
  domain(): string
  origin(): string
  isReady(): Promise<boolean>
  log: Log
  meter: Meter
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
  const envd = new Envd(router, control, log)
  const ports = new PortProxy(router)
  measureFleet(control.fleet, parts.meter)

  let unanswered = 0

  async function serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const [{ requestId }, answered] = [noteOn(request), observe(request, parts)]
    unanswered++
    response.once('close', () => {
      unanswered--
      answered(response.headersSent ? response.statusCode : UNANSWERED)
    })
    try {
      const target = targetOf(request)
      // A port's own answers are passed on as they are.
      if (target.to === 'port') return await ports.serve(request, response, target)
      response.setHeader(REQUEST_ID_HEADER, requestId)
      if (target.to === 'agent') await envd.serve(request, response, target)
      else await forRequest(requestId, () => rest(request, response))
    } catch (cause) {
      const error = reported(cause, request, log)
      // What follows a request whose framing is in doubt cannot be told from its body.
      response.shouldKeepAlive &&= error.code !== 'invalid_argument'
      response.setHeader(REQUEST_ID_HEADER, requestId)
      sendError(response, error, errorBody(error))
      discardBody(request)
    }
  }

  async function upgrade(request: IncomingMessage, client: Duplex, early: Buffer): Promise<void> {
    const answered = observe(request, parts)
    try {
      takeOver(client, early)
      const target = targetOf(request)
      const [, sandbox] = PROCESS_PATH.exec(request.url ?? '') ?? []
      if (target.to === 'port') await ports.upgrade(request, client, target)
      else if (sandbox) openProcessSocket(request, client, sandbox, parts)
      else await openTunnel(request, client, control, router)
      answered(101)
    } catch (cause) {
      const error = reported(cause, request, log)
      const headers = { ...retryHeaders(error), [REQUEST_ID_HEADER]: noteOn(request).requestId }
      refuseUpgrade(client, error, Object.entries(headers))
      answered(errorCodes[error.code].http)
    }
  }

  const server = createHttpServer(tls)
  const events: EventEmitter = server
  events.on('request', serve).on('upgrade', upgrade)
  return Object.assign(server, { isIdle: () => unanswered === 0 })
}
