import type { ServerResponse } from 'node:http'
import { transformSplitEnvelope } from '@connectrpc/connect/protocol'
import type { z } from 'zod'
import { BerthError, errorCodes, hasCode, retryHeaders, toBerthError } from '../../../common/errors.ts'
import { limits, MiB, SECOND } from '../../../common/limits.ts'
import { parse, parseJson } from '../../../common/parse.ts'
import type { Operation } from '../../../routing/operation.ts'
import { allocate } from '../../../wire/buffers.ts'
import type { CallerOperation } from '../../../wire/operations.ts'
import { readBody } from '../../request-body.ts'
import { noteOn } from '../../request-log.ts'
import { sendError, sendJson, write } from '../../responses.ts'
import type { Exchange } from './exchange.ts'

// The server's side of the Connect protocol, with the JSON codec that E2B's clients use. Connect's own router is
// not used, as it encodes every byte of output in JavaScript, twice.

const END_OF_STREAM = 2
const ENVELOPE_BYTES = 5
const STREAM_TYPE = 'application/connect+json'
const LONGEST_TIMER = 2 ** 31 - 1

export interface Method {
  /** The operation that serves it, whose scope the caller must have. */
  operation: CallerOperation
  contentType: string
  serve(exchange: Exchange): Promise<void>
  /** Answers with an error, when nothing has been sent yet. */
  refuse(response: ServerResponse, error: BerthError): void
}

/** The sandbox user that a call names, as `Basic base64("name:")`. */
export function userOf(exchange: Exchange): string | undefined {
  const encoded = /^Basic (.+)$/i.exec(exchange.header('authorization') ?? '')?.[1]
  return encoded && (Buffer.from(encoded, 'base64').toString().split(':')[0] || undefined)
}

function numberHeader(exchange: Exchange, name: string): number | undefined {
  const text = exchange.header(name)
  if (text !== undefined && !/^\d{1,10}$/.test(text))
    throw new BerthError('invalid_argument', `${name} is not a number`)
  return Number(text) || undefined
}

export const timeoutOf = (exchange: Exchange) => numberHeader(exchange, 'connect-timeout-ms')

const keepaliveOf = (exchange: Exchange) =>
  Math.min(numberHeader(exchange, 'keepalive-ping-interval') ?? 90, 3600) * SECOND

const TOO_LARGE = `a message is over ${limits.rpcMessage / MiB} MiB; send it in parts`
const decode = <T>(schema: z.ZodType<T>, bytes: Buffer) => parse(schema, parseJson(bytes, 'the message'), 'request')
const connectError = (error: BerthError) => ({ code: errorCodes[error.code].connect, message: error.message })

function refuseByStatus(response: ServerResponse, error: BerthError): void {
  sendError(response, error, connectError(error))
}

export function unary<T>(
  operation: CallerOperation,
  schema: z.ZodType<T>,
  handle: (request: T, exchange: Exchange) => Promise<object>,
): Method {
  const serve = async (exchange: Exchange) => {
    const request = decode(
      schema,
      await readBody(exchange.request, limits.rpcMessage, TOO_LARGE, (bytes) => exchange.hold(bytes)),
    )
    sendJson(exchange.response, 200, await handle(request, exchange))
  }
  return { operation, contentType: 'application/json', serve, refuse: refuseByStatus }
}

/** A streamed request's messages. */
export async function* messagesOf<T>(exchange: Exchange, schema: z.ZodType<T>): AsyncGenerator<T> {
  async function* body() {
    for await (const chunk of exchange.request.iterator({ destroyOnReturn: false })) {
      exchange.hold(chunk.length)
      yield chunk
    }
  }
  try {
    for await (const { flags, data } of transformSplitEnvelope(limits.rpcMessage)(body())) {
      if (flags !== 0) throw new BerthError('unsupported_media', 'compressed messages are not supported')
      yield decode(schema, Buffer.from(data.buffer, data.byteOffset, data.length))
      exchange.release()
    }
  } catch (error) {
    throw error instanceof BerthError ? error : new BerthError('invalid_argument', toBerthError(error).message)
  }
}

function envelope(flags: number, json: string[], encoding: 'utf8' | 'latin1' = 'utf8'): Buffer {
  const length = json.reduce((sum, part) => sum + Buffer.byteLength(part, encoding), 0)
  const bytes = allocate(ENVELOPE_BYTES + length)
  bytes.writeUInt8(flags)
  let at = bytes.writeUInt32BE(length, 1)
  for (const part of json) at += bytes.write(part, at, encoding)
  return bytes
}

const endOfStream = (error?: BerthError) =>
  envelope(END_OF_STREAM, [JSON.stringify({ error: error && connectError(error) })])

/** Connect's clients take a 429 on a stream for a server that is out of reach, so that refusal goes in the stream. */
function refuseStream(response: ServerResponse, error: BerthError): void {
  if (error.code !== 'rate_limited') refuseByStatus(response, error)
  else response.writeHead(200, { 'content-type': STREAM_TYPE, ...retryHeaders(error) }).end(endOfStream(error))
}

/** A streamed answer. Until its first message, an error can still be an HTTP status. */
export class Answer {
  #keepalive: Timer | undefined

  constructor(private readonly exchange: Exchange) {}

  send(message: object): Promise<void> | undefined {
    return this.#write(envelope(0, [JSON.stringify(message)]))
  }

  /** For JSON that the caller gives in parts, all in ASCII. */
  sendAscii(...json: string[]): Promise<void> | undefined {
    return this.#write(envelope(0, json, 'latin1'))
  }

  /** Repeats a message as often as the client asked, so that proxies leave a quiet stream open. */
  keepAlive(message: object): void {
    const { response } = this.exchange
    this.#keepalive = setInterval(() => response.writableNeedDrain || this.send(message), keepaliveOf(this.exchange))
    response.on('close', () => clearInterval(this.#keepalive))
  }

  /** Ends the operation, and not its work, when the client's timeout passes. */
  enforceTimeout(operation: Operation): void {
    const ms = timeoutOf(this.exchange)
    if (!ms || ms > LONGEST_TIMER) return
    const timer = setTimeout(() => operation.close(new BerthError('deadline_exceeded', 'the stream timed out')), ms)
    this.exchange.response.on('close', () => clearTimeout(timer))
  }

  finish(error?: BerthError): void {
    clearInterval(this.#keepalive)
    this.#start().end(endOfStream(error))
  }

  #write(bytes: Buffer): Promise<void> | undefined {
    return write(this.#start(), bytes)
  }

  #start() {
    const { response } = this.exchange
    return response.headersSent ? response : response.writeHead(200, { 'content-type': STREAM_TYPE })
  }
}

export function streaming(
  operation: CallerOperation,
  handle: (exchange: Exchange, answer: Answer) => Promise<void>,
): Method {
  const serve = async (exchange: Exchange) => {
    const answer = new Answer(exchange)
    try {
      // A bad header must be refused before any work starts.
      for (const check of [timeoutOf, keepaliveOf]) check(exchange)
      await handle(exchange, answer)
      answer.finish()
    } catch (error) {
      const isStatus = hasCode(error, 'sandbox_gone', 'unavailable') && !exchange.response.headersSent
      if (!(error instanceof BerthError) || isStatus) throw error
      noteOn(exchange.request).reason = error.code
      // Without those words the client asks after the sandbox, and then tells its user that it ended in mid-call.
      const isGone = error.code === 'sandbox_gone'
      answer.finish(isGone ? new BerthError(error.code, error.message.replace('was not found', 'has stopped')) : error)
    }
  }
  return { operation, contentType: STREAM_TYPE, serve, refuse: refuseStream }
}

/** A call with one request and a streamed answer. */
export function serverStreaming<T>(
  operation: CallerOperation,
  schema: z.ZodType<T>,
  handle: (request: T, exchange: Exchange, answer: Answer) => Promise<void>,
): Method {
  return streaming(operation, async (exchange, answer) => {
    const requests: T[] = []
    for await (const request of messagesOf(exchange, schema)) if (requests.push(request) > 1) break
    if (requests.length !== 1) throw new BerthError('invalid_argument', 'this call takes exactly one message')
    await handle(requests[0] as T, exchange, answer)
  })
}
