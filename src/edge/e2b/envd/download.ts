import type { OutgoingHttpHeaders } from 'node:http'
import { basename } from 'node:path'
import { pipeline } from 'node:stream/promises'
import { constants, createGzip } from 'node:zlib'
import { contentType } from 'mime-types'
import { BerthError } from '../../../common/errors.ts'
import type { Operation } from '../../../routing/operation.ts'
import { FileHead } from '../../../wire/guest-messages.ts'
import type { Arguments, AtPath } from '../../../wire/operations.ts'
import { Kind } from '../../../wire/stream.ts'
import { write } from '../../responses.ts'
import { type Exchange, messageIn } from './exchange.ts'

/** One range, before the file's size is known. HTTP lets a server ignore any other form and send the whole. */
export function rangeOf(header = ''): Arguments['readFile']['range'] {
  const [, first, last] = /^bytes=(\d{0,15})-(\d{0,15})$/.exec(header) ?? []
  if (!first && !Number(last)) return undefined
  if (!first) return { start: -Number(last) }
  return last && Number(last) < Number(first)
    ? undefined
    : { start: Number(first), end: last ? Number(last) + 1 : undefined }
}

/** Holds the agent to the length it announced. The last bytes wait for its word that all went well. */
async function* bodyOf(operation: Operation, length: number | undefined): AsyncGenerator<Buffer> {
  let left = length ?? Infinity
  let last: Buffer | undefined
  for (let record = await operation.next(); record.kind !== Kind.end; record = await operation.next()) {
    left -= record.payload.length
    if (left < 0 || record.kind !== Kind.bytes) throw wrongLength()
    if (left === 0) last ??= record.payload
    else yield record.payload
  }
  if (left !== 0 && length !== undefined) throw wrongLength()
  if (last) yield last
}

const wrongLength = () => new BerthError('protocol', "the sandbox's agent sent other than the length it announced")

export async function download(exchange: Exchange, file: AtPath): Promise<void> {
  const { response } = exchange
  // A file has no validator here that If-Range could be trusted with.
  const wanted = exchange.header('if-range') ? undefined : rangeOf(exchange.header('range'))
  const operation = exchange.open('readFile', { ...file, range: wanted })
  const { size, range, modified } = messageIn(FileHead, await operation.next())
  if (range && range.end <= range.start)
    return void response.writeHead(416, { 'content-range': `bytes */${size}` }).end()

  const name = basename(file.path)
  const length = range ? range.end - range.start : size
  const headers: OutgoingHttpHeaders = {
    'content-type': contentType(name) || 'application/octet-stream',
    'content-disposition': `inline; filename*=utf-8''${encodeURIComponent(name.toWellFormed()).replace(/['()*]/g, escape)}`,
    'last-modified': new Date(modified).toUTCString(),
    'accept-ranges': 'bytes',
    // Headers choose the sandbox, so one URL stands for many files.
    'cache-control': 'no-store',
    // A sandbox's file must not run as a page of the API's origin.
    'content-security-policy': 'sandbox',
    'x-content-type-options': 'nosniff',
  }
  if (range) headers['content-range'] = `bytes ${range.start}-${range.end - 1}/${size}`

  // Clients list gzip among others by habit, and name it alone when the user asked for it.
  if (!range && length !== 0 && exchange.header('accept-encoding') === 'gzip') {
    response.writeHead(200, { ...headers, 'content-encoding': 'gzip' })
    return pipeline(bodyOf(operation, length), createGzip({ level: constants.Z_BEST_SPEED }), response).catch(() => {})
  }
  if (length !== undefined) headers['content-length'] = length
  const status = range ? 206 : 200
  for await (const bytes of bodyOf(operation, length)) {
    if (!response.headersSent) response.writeHead(status, headers)
    if (bytes.length === length) return void response.end(bytes)
    await write(response, bytes)
  }
  if (!response.headersSent) response.writeHead(status, headers)
  response.end()
}
