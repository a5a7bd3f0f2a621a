import type { FileHandle } from 'node:fs/promises'
import { KiB, MiB } from '../common/limits.ts'

const PAGE = 4 * KiB
const MIN_CHUNK = 256 * KiB
export const MAX_CHUNK = 2 * MiB
/** Past the minimum, one page in this many ends a chunk. */
const BOUNDARY_ODDS = 128
const SAMPLE = 256
const READ_BYTES = 8 * MiB

/**
 * The length of the chunk that starts `bytes`. Pages' contents choose the boundaries, so that pages added to or
 * dropped from a memory image move only the chunks around them.
 */
export function chunkLength(bytes: Buffer): number {
  const limit = Math.min(bytes.length, MAX_CHUNK)
  for (let end = MIN_CHUNK; end < limit; end += PAGE) {
    if (Bun.hash.crc32(bytes.subarray(end - SAMPLE, end)) % BOUNDARY_ODDS === 0) return end
  }
  return limit
}

export async function* chunksOf(file: FileHandle): AsyncGenerator<Buffer> {
  let rest: Buffer = Buffer.alloc(0)
  for (let ended = false; !ended; ) {
    const block = Buffer.allocUnsafeSlow(READ_BYTES)
    block.set(rest)
    const { bytesRead } = await file.read(block, rest.length)
    ended = bytesRead === 0
    rest = block.subarray(0, rest.length + bytesRead)
    while (rest.length >= (ended ? 1 : MAX_CHUNK)) {
      const length = chunkLength(rest)
      yield rest.subarray(0, length)
      rest = rest.subarray(length)
    }
  }
}
