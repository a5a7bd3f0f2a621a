import type { IncomingMessage } from 'node:http'
import { BerthError } from '../common/errors.ts'

/** The whole body. One that is over `limit` is refused without being read to its end, as is one that `hold` throws on. */
export function readBody(
  request: IncomingMessage,
  limit: number,
  tooLarge: string,
  hold?: (bytes: number) => void,
): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const cutShort = () => reject(new BerthError('invalid_argument', 'the request was cut short'))
    if (Number(request.headers['content-length']) > limit) throw new BerthError('too_large', tooLarge)
    if (request.destroyed) return cutShort()
    const chunks: Buffer[] = []
    let length = 0
    const take = (chunk: Buffer) => {
      try {
        length += chunk.length
        if (length > limit) throw new BerthError('too_large', tooLarge)
        hold?.(chunk.length)
        chunks.push(chunk)
      } catch (error) {
        request.off('data', take)
        chunks.length = 0
        reject(error)
      }
    }
    request.on('data', take)
    request.on('end', () => resolve(Buffer.concat(chunks.splice(0))))
    // HTTP/2 has no error for a reset stream, and ends its body as if whole.
    request.on('error', cutShort).on('aborted', cutShort)
  })
}

/** The body as it arrives. It fails if the request is cut short, and leaves the connection open for a refusal. */
export async function* bodyChunks(request: IncomingMessage): AsyncGenerator<Buffer> {
  yield* request.iterator({ destroyOnReturn: false })
  if (request.aborted) throw new BerthError('invalid_argument', 'the request was cut short')
}

/** Drops the rest of a body, as some clients read the answer only once they have sent it all. */
export function discardBody(request: IncomingMessage): void {
  // Unlike `resume`, a listener still takes effect if an iterator lets go of the stream later.
  request.unpipe().on('data', () => {})
  request.resume()
}
