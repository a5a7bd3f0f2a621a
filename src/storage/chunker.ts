import type { FileHandle } from 'node:fs/promises'
import { KiB, MiB } from '../common/limits.ts'
import { nextData } from '../linux/descriptors.ts'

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
function chunkLength(bytes: Buffer): number {
  const limit = Math.min(bytes.length, MAX_CHUNK)
  for (let end = MIN_CHUNK; end < limit; end += PAGE) {
    if (Bun.hash.crc32(bytes.subarray(end - SAMPLE, end)) % BOUNDARY_ODDS === 0) return end
  }
  return limit
}

/** The parts of a sparse file that hold data. A hole smaller than a chunk counts as data. */
function* extentsOf(fd: number, size: number): Generator<[start: number, end: number]> {
  const cellWithData = (from: number) => Math.floor((nextData(fd, from) ?? Infinity) / MIN_CHUNK) * MIN_CHUNK
  for (let start = cellWithData(0); start < size; ) {
    let end = start + MIN_CHUNK
    while (end < size && cellWithData(end) === end) end += MIN_CHUNK
    yield [start, Math.min(end, size)]
    start = cellWithData(end)
  }
}

/** The file's data in order, each chunk with its offset. Holes are left out. */
export async function* chunksOf(file: FileHandle, size: number): AsyncGenerator<{ offset: number; bytes: Buffer }> {
  for (const [start, end] of extentsOf(file.fd, size)) {
    let rest: Buffer = Buffer.alloc(0)
    for (let read = start; read < end; ) {
      const block = Buffer.allocUnsafeSlow(Math.min(READ_BYTES, rest.length + end - read))
      block.set(rest)
      const { bytesRead } = await file.read(block, rest.length, block.length - rest.length, read)
      if (bytesRead === 0) throw new Error('a file shrank while it was being stored')
      read += bytesRead
      rest = block.subarray(0, rest.length + bytesRead)
      while (rest.length >= (read === end ? 1 : MAX_CHUNK)) {
        const length = chunkLength(rest)
        yield { offset: read - rest.length, bytes: rest.subarray(0, length) }
        rest = rest.subarray(length)
      }
    }
  }
}
