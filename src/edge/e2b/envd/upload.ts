import { basename } from 'node:path'
import { type Readable, Transform } from 'node:stream'
import { createGunzip } from 'node:zlib'
import { Busboy, type BusboyHeaders } from '@fastify/busboy'
import { BerthError, messageOf } from '../../../common/errors.ts'
import { KiB, limits } from '../../../common/limits.ts'
import type { Operation } from '../../../routing/operation.ts'
import { discard } from '../../../wire/buffers.ts'
import { WrittenFile } from '../../../wire/guest-messages.ts'
import { Kind } from '../../../wire/stream.ts'
import { sendJson } from '../../responses.ts'
import type { Exchange } from './exchange.ts'

const METADATA_HEADER = 'x-metadata-'
/** What Linux's bound on an attribute's name leaves after the prefix. */
const LONGEST_KEY = 246
const GATHERED_CHUNKS = 64

function metadataOf({ request }: Exchange): Record<string, string> {
  const entries = Object.entries(request.headers).filter(([name]) => name.startsWith(METADATA_HEADER))
  const metadata = Object.fromEntries(
    entries.map(([name, value]) => [name.slice(METADATA_HEADER.length), String(value)]),
  )
  if (JSON.stringify(metadata).length > limits.fileMetadata) {
    throw new BerthError('too_large', `a file's metadata is over ${limits.fileMetadata / KiB} KiB`)
  }
  if (Object.keys(metadata).some((key) => key.length > LONGEST_KEY))
    throw new BerthError('invalid_argument', `a key of a file's metadata can have ${LONGEST_KEY} characters`)
  return metadata
}

/** The body, decoded. A failure of the request fails this too, but not the other way round: an answer is still due. */
function bodyOf({ request, response }: Exchange): Readable {
  const encoding = request.headers['content-encoding']?.toLowerCase() ?? 'identity'
  if (encoding === 'identity') return request
  if (encoding !== 'gzip')
    throw new BerthError('unsupported_media', `the content encoding ${encoding} is not supported`)
  const gunzip = createGunzip({ chunkSize: limits.recordPayload })
  // It can fail after its reader has let go, and an error with no listener ends the process.
  gunzip.on('error', () => {})
  response.on('close', () => gunzip.destroy())
  return request.on('error', (error) => gunzip.destroy(error)).pipe(gunzip)
}

/** Every hop pays for each record, and nothing of a file shows before its end. So chunks wait until they fill one. */
async function* gathered(content: AsyncIterable<Buffer>): AsyncGenerator<Buffer[]> {
  let [chunks, size]: [Buffer[], number] = [[], 0]
  for await (const chunk of content) {
    if (size > 0 && (size + chunk.length > limits.recordPayload || chunks.length === GATHERED_CHUNKS)) {
      yield chunks
      ;[chunks, size] = [[], 0]
    }
    chunks.push(chunk)
    size += chunk.length
  }
  yield chunks
}

/** `spent` gets each chunk once it has been copied. */
async function sendFile(
  operation: Operation,
  path: string | undefined,
  content: Readable,
  spent?: typeof discard,
): Promise<void> {
  if (!path || path.includes('\0'))
    throw new BerthError('invalid_argument', 'an upload needs a valid path or file name')
  await operation.writable()
  operation.send({ path } satisfies WrittenFile)
  for await (const chunks of gathered(content.iterator({ destroyOnReturn: false }))) {
    operation.write(Kind.bytes, ...chunks)
    if (spent) chunks.forEach(spent)
    await operation.writable()
  }
}

/** Sends each part named `file`, in order. A `path` in the query names the only one. */
function sendParts(operation: Operation, path: string | undefined, exchange: Exchange): Promise<void> {
  return new Promise((resolve, reject) => {
    const headers = exchange.request.headers as BusboyHeaders
    const parts = new Busboy({ headers, preservePath: true, isPartAFile: () => true, fileHwm: limits.recordPayload })
    let [earlier, sent] = [Promise.resolve(), Promise.resolve()]
    let count = 0
    parts.on('file', (field, content, name) => {
      content.on('error', reject)
      if (field !== 'file') return void content.resume()
      if (++count > (path ? 1 : limits.filesPerUpload)) {
        const why = path ? 'several files cannot go to one path' : `an upload can have ${limits.filesPerUpload} files`
        return reject(new BerthError('invalid_argument', why))
      }
      earlier = sent
      sent = sent.then(() => sendFile(operation, path || name, content))
      sent.catch(reject)
    })
    parts.on('error', reject).on('finish', () => {
      if (count > 0) resolve(sent)
      else reject(new BerthError('invalid_argument', 'the form has no part named "file"'))
    })
    // The parser waits only for the file that it is in, and would heap up any number of small ones.
    const gate = new Transform({
      transform: (bytes, _, pass) => void earlier.then(() => pass(null, bytes), reject),
    })
    bodyOf(exchange).on('error', reject).pipe(gate).pipe(parts)
  })
}

/** The agent commits a file only when the next starts or the stream ends, so a broken body replaces nothing. */
export async function upload(exchange: Exchange, { path, user }: { path?: string; user?: string }): Promise<void> {
  const metadata = metadataOf(exchange)
  const isMultipart = /^multipart\//i.test(exchange.header('content-type') ?? '')
  const operation = exchange.open('writeFiles', { user, metadata })
  const send = async () => {
    try {
      await (isMultipart ? sendParts(operation, path, exchange) : sendFile(operation, path, bodyOf(exchange), discard))
      operation.end()
    } catch (error) {
      throw error instanceof BerthError
        ? error
        : new BerthError('invalid_argument', `the upload is broken: ${messageOf(error)}`)
    }
  }
  const [written] = await Promise.all([exchange.collect(operation, WrittenFile), send()])
  const labels = Object.keys(metadata).length > 0 ? metadata : undefined
  const views = written.map(({ path }) => ({ name: basename(path), path, type: 'file', metadata: labels }))
  sendJson(exchange.response, 200, views)
}
