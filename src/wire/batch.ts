import { LARGE } from './buffers.ts'
import type { Frame } from './frame.ts'

/** Joins runs of small frames, so that they share a system call. */
export function* batched(frames: Frame[]): Generator<Buffer> {
  let small: Frame[] = []
  const joined = () => (small.length === 1 ? (small[0] as Frame) : Buffer.concat(small))
  for (const frame of frames) {
    if (frame.length < LARGE) small.push(frame)
    else {
      if (small.length > 0) yield joined()
      small = []
      yield frame
    }
  }
  if (small.length > 0) yield joined()
}
