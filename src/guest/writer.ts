import { WOULD_BLOCK, writeSome } from '../linux/descriptors.ts'
import { whileWritable } from './loop.ts'

/** Writes to a non-blocking descriptor in order, keeping what does not fit yet. */
export class Writer {
  #queue: { bytes: Buffer; done?: (written: boolean) => void }[] = []

  constructor(private readonly fd: number) {}

  /** `done` learns whether the descriptor took all of the bytes. */
  write(bytes: Buffer, done?: (written: boolean) => void): void {
    if (this.#queue.push({ bytes, done }) === 1) this.#flush()
  }

  discard(): void {
    whileWritable(this.fd, undefined)
    for (const { done } of this.#queue.splice(0)) done?.(false)
  }

  readonly #flush = (): void => {
    for (let head = this.#queue[0]; head; head = this.#queue[0]) {
      if (head.bytes.length === 0) {
        this.#queue.shift()
        head.done?.(true)
        continue
      }
      const written = writeSome(this.fd, head.bytes)
      if (written === 0) this.discard()
      else if (written !== WOULD_BLOCK) head.bytes = head.bytes.subarray(written)
      else break
    }
    whileWritable(this.fd, this.#queue.length > 0 ? this.#flush : undefined)
  }
}
