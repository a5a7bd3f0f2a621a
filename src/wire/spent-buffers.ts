import { edenGC, fullGC } from 'bun:jsc'
import { MiB } from '../common/limits.ts'

const COLLECT_EVERY = 8 * MiB
/** Frames that waited for an acknowledgement have aged past the quick collection. */
const FULL_EVERY = 8

let carried = 0
let collections = 0

/** Left to itself, Bun lets spent buffers pile up by the hundred megabytes. In a guest, that is the user's memory. */
export function countTraffic(bytes: number): void {
  carried += bytes
  if (carried < COLLECT_EVERY) return
  carried = 0
  if (++collections % FULL_EVERY === 0) fullGC()
  else edenGC()
}
