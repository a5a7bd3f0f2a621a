import { once } from 'node:events'
import type { IncomingMessage } from 'node:http'
import type { Duplex } from 'node:stream'
// The npm package `ws`. Under that name Bun substitutes its own, which cannot take a bare connection.
import { type WebSocket, WebSocketServer } from 'ws-package'
import { BerthError } from '../../common/errors.ts'
import { limits, SECOND } from '../../common/limits.ts'
import { parse, parseJson } from '../../common/parse.ts'
import { callerFor } from '../api.ts'
import type { EdgeParts } from '../edge.ts'
import { noteOn } from '../request-log.ts'
import { reported } from '../responses.ts'
import { FromClient, type FromServer, Opening } from './process-messages.ts'
import { ProcessSession } from './process-session.ts'

export const PROCESS_PATH = /^\/berth\/v1\/sandboxes\/([^/]+)\/process$/

const OPENING_DEADLINE = 10 * SECOND
/** Proxies close a connection that is silent for a minute. */
const PING_EVERY = 25 * SECOND
/** An honest client cannot have this much unread, as it acknowledges only what it has read. */
const UNREAD_AT_MOST = 16 * limits.streamWindow

const server = new WebSocketServer({ noServer: true, clientTracking: false, maxPayload: limits.framePayload })

/** A command or a terminal over a WebSocket. The key is in the first message, as a browser can set no header. */
export function openProcessSocket(request: IncomingMessage, client: Duplex, sandbox: string, parts: EdgeParts): void {
  noteOn(request).route = 'process'
  server.handleUpgrade(request, client, Buffer.alloc(0), (socket) => {
    const pinger = setInterval(() => socket.ping(), PING_EVERY)
    socket.on('error', () => {}).on('close', () => clearInterval(pinger))
    // Each ping queues a pong, before any key has been shown.
    socket.on('ping', () => dropIfDeaf(socket))
    serve(request, socket, sandbox, parts)
      .catch((cause) => {
        const { message, code } = reported(cause, request, parts.log)
        send(socket, { type: 'error', message, reason: code })
      })
      .finally(() => socket.close(1000))
  })
}

function dropIfDeaf(socket: WebSocket): void {
  if (socket.bufferedAmount > UNREAD_AT_MOST) socket.terminate()
}

function send(socket: WebSocket, message: FromServer | Buffer): void {
  dropIfDeaf(socket)
  socket.send(Buffer.isBuffer(message) ? message : JSON.stringify(message))
}

async function serve(request: IncomingMessage, socket: WebSocket, sandbox: string, { control, router }: EdgeParts) {
  const misuse = Promise.withResolvers<never>()
  // It can come after another failure has ended the session.
  misuse.promise.catch(() => {})
  const early = () => misuse.reject(new BerthError('invalid_argument', 'a message came before `started`'))
  // Set at once, as the second message can come in the same read as the first.
  socket.once('message', () => socket.on('message', early))
  const [first] = await once(socket, 'message', { signal: AbortSignal.timeout(OPENING_DEADLINE) }).catch(() => {
    throw new BerthError('invalid_argument', 'no first message came')
  })
  const opening = parse(Opening, parseJson(first, 'the first message'), 'first message')
  const caller = await Promise.race([callerFor(request, control, sandbox, opening.key), misuse.promise])
  if (socket.readyState !== socket.OPEN) return

  const session = new ProcessSession(router, caller, opening, (message) => send(socket, message))
  socket.off('message', early).on('close', () => session.hangUp())
  socket.on('message', (data: Buffer, isBinary) => {
    try {
      if (isBinary) session.write(data)
      else session.take(parse(FromClient, parseJson(data, 'a message'), 'message'))
    } catch (error) {
      misuse.reject(error)
    }
  })
  await Promise.race([session.run(), misuse.promise])
}
