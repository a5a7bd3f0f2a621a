import type { IncomingMessage, ServerResponse } from 'node:http'
import { type BerthError, errorCodes, retryHeaders, toBerthError } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import { LARGE, release } from '../wire/buffers.ts'
import { noteOn } from './request-log.ts'

export function sendJson(response: ServerResponse, status: number, body: unknown): void {
  const text = JSON.stringify(body)
  response.writeHead(status, { 'content-type': 'application/json', 'content-length': Buffer.byteLength(text) })
  response.end(text)
}

export function sendError(response: ServerResponse, error: BerthError, body: object): void {
  for (const [name, value] of Object.entries(retryHeaders(error))) response.setHeader(name, value)
  sendJson(response, errorCodes[error.code].http, body)
}

/** E2B's clients read the status from the body. `reason` is Berth's own code. */
export const errorBody = (error: BerthError) => ({
  code: errorCodes[error.code].http,
  message: error.message,
  reason: error.code,
})

/** Anything that is not a `BerthError` is a fault in Berth, and worth a log line. */
export function reported(error: unknown, request: IncomingMessage, log: Log): BerthError {
  const known = toBerthError(error)
  const note = Object.assign(noteOn(request), { reason: known.code })
  if (known !== error) log.error({ ...note, err: error }, 'a request failed')
  return known
}

/** An HTTP/2 response says so only through its stream. */
export const isGone = (response: ServerResponse & { stream?: { destroyed: boolean } }) =>
  (response.stream ?? response).destroyed

/** Writes and releases, and waits if the client is behind. Never fails: the response's `close` tells of a lost client. */
export function write(response: ServerResponse, bytes: Uint8Array): Promise<void> | undefined {
  if (response.write(bytes, bytes.length < LARGE ? undefined : () => release(bytes)) || isGone(response))
    return undefined
  return new Promise((resolve) => {
    const done = () => {
      response.off('drain', done).off('close', done)
      resolve()
    }
    response.on('drain', done).on('close', done)
  })
}
