import {
  type ClientRequest,
  type IncomingMessage,
  type InformationEvent,
  type RequestOptions,
  request,
  type ServerResponse,
  STATUS_CODES,
} from 'node:http'
import type { Duplex } from 'node:stream'
import { BerthError, errorCodes } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import { abort, splice } from './splice.ts'

// Passes HTTP on as it comes, with header names, order and values kept. Only what concerns one hop is changed.

export type Header = [name: string, value: string]

const HOP_BY_HOP = new Set([
  'connection',
  'keep-alive',
  'proxy-connection',
  'te',
  'transfer-encoding',
  'upgrade',
  'http2-settings',
  'expect',
])

function pairs(raw: string[]): Header[] {
  const headers: Header[] = []
  for (let at = 0; at < raw.length; at += 2) headers.push([raw[at] as string, raw[at + 1] as string])
  return headers
}

const endToEnd = (raw: string[]) =>
  pairs(raw).filter(([name]) => name[0] !== ':' && !HOP_BY_HOP.has(name.toLowerCase()))

/** `node:http` refuses to announce trailers in a message that is not in chunks. */
const withoutTrailer = (headers: Header[]) => headers.filter(([name]) => name.toLowerCase() !== 'trailer')

export const hostOf = ({ headers }: IncomingMessage) => String(headers[':authority'] ?? headers.host ?? '')

/** Refuses what two servers could read differently. The parser has already refused conflicting lengths. */
export function requirePlainFraming({ headers, rawHeaders, url, httpVersion }: IncomingMessage): void {
  const coding = headers['transfer-encoding']
  const hosts = pairs(rawHeaders).filter(([name]) => name.toLowerCase() === 'host')
  const refuse = (what: string) => new BerthError('invalid_argument', `ambiguous request: ${what}`)
  if (coding !== undefined && (coding.toLowerCase() !== 'chunked' || httpVersion !== '1.1'))
    throw refuse('its Transfer-Encoding')
  if (hosts.length > 1 || hosts.some(([, value]) => value !== (headers[':authority'] ?? value)))
    throw refuse('it names two hosts')
  if (url?.[0] !== '/') throw refuse('its target is not a path')
}

/** The headers to pass on; a request's trailers are not. HTTP/2 names the host apart, and may split cookies. */
export function headersToForward(incoming: IncomingMessage): Header[] {
  const headers = withoutTrailer(endToEnd(incoming.rawHeaders))
  if (incoming.httpVersionMajor < 2) return headers
  const { cookie } = incoming.headers
  const others = headers.filter(([name]) => name !== 'host' && name !== 'cookie')
  return [['host', hostOf(incoming)], ...others, ...(cookie ? [['cookie', cookie] as Header] : [])]
}

export function hasBody(incoming: IncomingMessage & { stream?: { endAfterHeaders: boolean } }): boolean {
  if (incoming.stream) return !incoming.stream.endAfterHeaders
  return Boolean(incoming.headers['transfer-encoding'] || Number(incoming.headers['content-length']))
}

type Upstream = Pick<RequestOptions, 'agent' | 'createConnection' | 'host'>

const send = ({ method, url }: IncomingMessage, upstream: Upstream, headers: Header[]): ClientRequest =>
  request({ ...upstream, method, path: url, headers: headers.flat(), maxHeaderSize: limits.headers })

/** Resolves once the answer has begun. Until then a failure is the caller's to report; `reused` is set on it. */
export function forwardRequest(
  incoming: IncomingMessage,
  response: ServerResponse,
  upstream: Upstream,
  headers: Header[],
) {
  return new Promise<void>((resolve, reject) => {
    const withBody = hasBody(incoming)
    const hasLength = incoming.headers['content-length'] !== undefined
    const takesBody = ['POST', 'PUT', 'PATCH'].includes(incoming.method ?? '')
    const framing: Header[] = hasLength
      ? []
      : withBody
        ? [['Transfer-Encoding', 'chunked']]
        : takesBody
          ? [['Content-Length', '0']]
          : []
    const outgoing = send(incoming, upstream, [...headers, ...framing])
    let answered: IncomingMessage | undefined
    outgoing.on('error', (error) => {
      // The parser would take this for the end of an answer that has no length.
      if (answered && !answered.complete) answered.destroy(error)
      reject(Object.assign(error, { reused: outgoing.reusedSocket }))
    })
    outgoing.on('close', () => answered || reject(new Error('the connection closed without an answer')))
    response.on('close', () => (answered?.complete && outgoing.writableEnded) || outgoing.destroy())
    if (incoming.httpVersion !== '1.0') outgoing.on('information', interimRelay(response))
    outgoing.on('response', (answer) => {
      answered = answer
      try {
        relayAnswer(answer, response)
        resolve()
      } catch (error) {
        outgoing.destroy()
        reject(error)
      }
    })
    if (!withBody) return void outgoing.end()
    outgoing.flushHeaders()
    incoming.pipe(outgoing)
    // After an early answer the rest is dropped, as some clients read only once they have sent it all.
    outgoing.on('close', () => incoming.unpipe().resume())
  })
}

/** 100 is not among them, as whoever took the request has already answered its `Expect`. */
const INTERIM_STATUSES = [102, 103]

/** Interim answers cannot wait for a client that is not reading, so only so many are passed on. */
function interimRelay(response: ServerResponse) {
  let [count, bytes] = [0, 0]
  return ({ statusCode, rawHeaders }: InformationEvent) => {
    if (!INTERIM_STATUSES.includes(statusCode)) return
    bytes += rawHeaders.join(': ').length
    if (++count > limits.interimAnswers || bytes > limits.headers) return
    const headers = endToEnd(rawHeaders).filter(([name]) => name.toLowerCase() !== 'content-length')
    try {
      response.writeInformation(statusCode, response.req.httpVersionMajor < 2 ? headers.flat() : byName(headers))
    } catch {
      // It is only a hint. The final answer does not depend on it.
    }
  }
}

function byName(headers: Header[]): Record<string, string[]> {
  const groups = Map.groupBy(headers, ([name]) => name.toLowerCase())
  return Object.fromEntries([...groups].map(([name, group]) => [name, group.map(([, value]) => value)]))
}

/** The status of an answer that can be passed on. */
function statusOf({ statusCode = 0, headers }: IncomingMessage): number {
  const coding = headers['transfer-encoding']
  if (statusCode < 200 || statusCode > 599) throw new Error(`its status is ${statusCode}`)
  if (coding !== undefined && coding.toLowerCase() !== 'chunked') throw new Error('its framing is ambiguous')
  return statusCode
}

function relayAnswer(answer: IncomingMessage, response: ServerResponse): void {
  const status = statusOf(answer)
  const { method, httpVersion, httpVersionMajor } = response.req
  const hasChunks = answer.headers['transfer-encoding'] && method !== 'HEAD' && ![204, 304].includes(status)
  const passed = endToEnd(answer.rawHeaders)
  const headers = (hasChunks && httpVersion !== '1.0' ? passed : withoutTrailer(passed)).flat()
  response.sendDate = false
  if (httpVersionMajor < 2) response.writeHead(status, answer.statusMessage, headers)
  else response.writeHead(status, headers)
  // An answer whose body is already here goes out in one write. Any other must not wait for its first byte.
  const flush = setImmediate(() => answer.readableDidRead || response.writableEnded || response.flushHeaders())
  answer.on('error', () => {
    clearImmediate(flush)
    cutShort(response)
  })
  answer.on('end', () => answer.rawTrailers.length > 0 && response.addTrailers(answer.trailers))
  answer.pipe(response)
}

/** Ends an answer that has begun, in a way that no client can take for its proper end. */
export function cutShort(response: ServerResponse): void {
  if (response.req.httpVersion === '1.0' && response.socket) abort(response.socket)
  else response.destroy(new Error('the answer was cut short'))
}

const head = (status: number, message: string | undefined, headers: Header[]) =>
  Buffer.from(
    `HTTP/1.1 ${status} ${message ?? STATUS_CODES[status]}\r\n${headers.map((pair) => `${pair.join(': ')}\r\n`).join('')}\r\n`,
    'latin1',
  )

export const switchingTo = (protocol: string, more: Header[] = []) =>
  head(101, undefined, [['Connection', 'Upgrade'], ['Upgrade', protocol], ...more])

/** The client's bytes pass only after a 101. Otherwise its next request, meant for anyone, would go there too. */
export function forwardUpgrade(incoming: IncomingMessage, client: Duplex, upstream: Upstream, headers: Header[]) {
  return new Promise<void>((resolve, reject) => {
    if (hasBody(incoming)) throw new BerthError('invalid_argument', 'an upgrade cannot have a body')
    const outgoing = send(incoming, upstream, [
      ...headers,
      ['Connection', 'Upgrade'],
      ['Upgrade', incoming.headers.upgrade ?? ''],
    ])
    const abandon = () => outgoing.destroy()
    client.on('end', abandon).on('close', abandon)
    outgoing.on('error', reject)
    outgoing.on('upgrade', (answer, server, early) => {
      client.off('end', abandon).off('close', abandon)
      client.write(Buffer.concat([head(101, answer.statusMessage, pairs(answer.rawHeaders)), early]))
      splice(client, server)
      resolve()
    })
    outgoing.on('response', (answer) => {
      try {
        const headers: Header[] = [...endToEnd(answer.rawHeaders), ['Connection', 'close']]
        client.write(head(statusOf(answer), answer.statusMessage, headers))
        answer.on('error', () => abort(client)).pipe(client.resume())
        resolve()
      } catch (error) {
        abandon()
        reject(error)
      }
    })
    if (client.readable) outgoing.end()
    else abandon()
  })
}

/** Answers a request for an upgrade with an error, and hangs up. */
export function refuseUpgrade(client: Duplex, error: BerthError, more: Header[] = []): void {
  const code = errorCodes[error.code].http
  const body = Buffer.from(JSON.stringify({ code, message: error.message }))
  const headers: Header[] = [
    ['Content-Type', 'application/json'],
    ['Content-Length', String(body.length)],
    ['Connection', 'close'],
    ...more,
  ]
  client.resume().end(Buffer.concat([head(code, undefined, headers), body]), () => client.destroy())
}
