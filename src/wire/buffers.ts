import { edenGC, fullGC } from 'bun:jsc'
import { KiB, MiB } from '../common/limits.ts'

// Left to itself, Bun lets spent buffers pile up by the hundred megabytes, and then finding them costs more than
// carrying their bytes did. So a large one is freed as soon as its last holder lets go. Forgetting to let go only
// leaves it to the collector. Letting go too early empties it, and never shows another's bytes.

export const LARGE = 32 * KiB
const COLLECT_EVERY = 8 * MiB
/** What waited for a slow reader has aged past the quick collection. */
const FULL_EVERY = 8

/** The environment of a process that relays. Bun counts even freed buffers, and would collect after each 8 MiB. */
export const RARER_COLLECTIONS = { BUN_JSC_largeHeapSize: String(32 * MiB) }

const holders = new WeakMap<ArrayBufferLike, number>()
let unfreed = 0
let collections = 0

/** Counts bytes that the collector will have to find, unless they are freed first. */
export function countGarbage(bytes: number): void {
  unfreed += bytes
  if (unfreed < COLLECT_EVERY) return
  unfreed = 0
  if (++collections % FULL_EVERY === 0) fullGC()
  else edenGC()
}

const ownsLargeBuffer = (bytes: Uint8Array) => bytes.length >= LARGE && bytes.length === bytes.buffer.byteLength

/** Makes the caller the one holder of bytes that nothing else refers to. */
export function adopt(bytes: Buffer): Buffer {
  if (ownsLargeBuffer(bytes)) holders.set(bytes.buffer, 1)
  countGarbage(bytes.length)
  return bytes
}

export const allocate = (size: number) => adopt(Buffer.allocUnsafe(size))

function count(bytes: Uint8Array, change: number): void {
  const before = bytes.length >= LARGE && holders.get(bytes.buffer)
  if (!before) return
  if (before + change > 0) holders.set(bytes.buffer, before + change)
  else free(bytes.buffer as ArrayBuffer)
}

/** Only a `LARGE` part of a buffer can hold it. A smaller one must be copied. */
export const hold = (bytes: Uint8Array) => count(bytes, 1)
export const release = (bytes: Uint8Array) => count(bytes, -1)

/** Frees bytes that nothing else refers to, and that were counted as garbage. */
export function discard(bytes: Uint8Array): void {
  if (ownsLargeBuffer(bytes)) free(bytes.buffer as ArrayBuffer)
}

function free(buffer: ArrayBuffer): void {
  unfreed = Math.max(0, unfreed - buffer.byteLength)
  buffer.transfer(0)
}
