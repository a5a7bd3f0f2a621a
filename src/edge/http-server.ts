import { createServer, type IncomingMessage, type Server, type ServerResponse, STATUS_CODES } from 'node:http'
import { createSecureServer, type Http2SecureServer, type ServerHttp2Session } from 'node:http2'
import type { Duplex } from 'node:stream'
import type { KeyPair } from '../channels/cluster-network.ts'
import { BerthError, hasCode } from '../common/errors.ts'
import { KiB, limits, MINUTE } from '../common/limits.ts'
import { errorBody } from './responses.ts'

/** How long a connection may go with no request under way. A transfer or a quiet stream takes as long as it likes. */
interface Patience {
  headers: number
  idle: number
}

/** Idle connections outlast every client's pool. */
const PATIENCE: Patience = { headers: MINUTE, idle: 11 * MINUTE }

const HTTP2 = {
  allowHTTP1: true,
  settings: { maxConcurrentStreams: limits.streamsPerSandbox, initialWindowSize: limits.streamWindow },
  maxSessionMemory: 256,
  // A port's answer is passed on even if it repeats a header that should come once.
  strictSingleValueFields: false,
}

export const malformed = (why: string) => new BerthError('invalid_argument', `the request is malformed: ${why}`)

function refusalFor(error: Error) {
  if (hasCode(error, 'HPE_HEADER_OVERFLOW'))
    return { ...errorBody(new BerthError('too_large', `the headers are over ${limits.headers / KiB} KiB`)), code: 431 }
  // A browser that opened the connection ahead of need tries again after a 408, and shows any other refusal.
  if (hasCode(error, 'ERR_HTTP_REQUEST_TIMEOUT'))
    return { ...errorBody(new BerthError('deadline_exceeded', 'the headers did not come in time')), code: 408 }
  return errorBody(malformed(error.message))
}

/** Answers what the HTTP parser could not make a request of. */
function refuseConnection(error: Error, socket: Duplex & { _httpMessage?: ServerResponse }): void {
  // An answer must not land in the middle of another.
  if (!socket.writable || socket._httpMessage?.headersSent) return void socket.destroy()
  const body = refusalFor(error)
  const head = `HTTP/1.1 ${body.code} ${STATUS_CODES[body.code]}\r\ncontent-type: application/json\r\nconnection: close`
  socket.end(`${head}\r\n\r\n${JSON.stringify(body)}`, () => socket.destroy())
}

/** Some clients offer h2c with every request. A server may pass that over, and answer in HTTP/1.1. */
const needsUpgrade = ({ headers }: IncomingMessage) => headers.upgrade?.toLowerCase() !== 'h2c'

/** With no handshake, an answer would wait to be sent for ever, and hold the connection. */
const hangUp = (_: Error, socket: Duplex) => socket.destroy()

/** The server's own timeouts are for HTTP/1 alone. */
function closeWhenUnused(session: ServerHttp2Session, patience: Patience): void {
  const close = () => session.destroy()
  let timer = setTimeout(close, patience.headers)
  let streams = 0
  session.on('close', () => clearTimeout(timer))
  session.on('stream', (stream) => {
    streams++
    clearTimeout(timer)
    stream.on('close', () => {
      if (--streams === 0 && !session.destroyed) timer = setTimeout(close, patience.idle)
    })
  })
}

/** The edge's connections. With a certificate it speaks TLS, and HTTP/2 to clients that offer it. */
export function createHttpServer(tls: KeyPair | undefined, patience = PATIENCE): Server | Http2SecureServer {
  const options = {
    requestTimeout: 0,
    headersTimeout: patience.headers,
    connectionsCheckingInterval: patience.headers / 10,
    keepAliveTimeout: patience.idle,
    // Keepalives find a client that has vanished without a word, which would otherwise hold its streams for good.
    keepAlive: true,
    keepAliveInitialDelay: MINUTE,
    maxHeaderSize: limits.headers,
    shouldUpgradeCallback: needsUpgrade,
  }
  if (!tls) return createServer(options).on('clientError', refuseConnection)
  return createSecureServer({ ...options, ...tls, ...HTTP2, handshakeTimeout: patience.headers })
    .prependListener('tlsClientError', hangUp)
    .on('session', (session) => closeWhenUnused(session, patience))
    .on('clientError', refuseConnection)
}
