import { limits } from '../common/limits.ts'
import { readSome, WOULD_BLOCK } from '../linux/descriptors.ts'
import { batched } from '../wire/batch.ts'
import { hold, LARGE, release } from '../wire/buffers.ts'
import { encodeFrame, type Frame, FrameParser, FrameType, typeOf } from '../wire/frame.ts'
import type { FrameSink } from '../wire/link.ts'
import { syncAnswer } from '../wire/sync.ts'
import { whileReadable } from './loop.ts'
import { Writer } from './writer.ts'

/** The agent's end of the connection to its bridge. */
export class Transport implements FrameSink {
  #pending: Frame[] = []
  /** Its own, as a frame's handler may use the scratch buffer while later frames are still in here. */
  readonly #inbound = Buffer.allocUnsafeSlow(limits.recordPayload)
  #opens = 0
  #idleAt = 0
  #connection: { fd: number; writer: Writer; ended: () => void } | undefined
  readonly #parser = new FrameParser((frame) => this.#receive(frame))
  onFrame: (frame: Frame) => void = () => {}
  /** The channels of the last bridge connection are void. */
  onReset: () => void = () => {}

  /** Takes a non-blocking descriptor in place of the last. `ended` is called once it is no longer used. */
  use(fd: number, ended: () => void): void {
    this.#end()
    this.#connection = { fd, writer: new Writer(fd), ended }
    whileReadable(fd, () => this.#read(fd))
  }

  send(frame: Frame): void {
    hold(frame)
    this.#pending.push(frame)
    if (frame.length >= LARGE) this.flush()
  }

  /** Whether an operation has come since the last report of idleness. */
  get hasWorked(): boolean {
    return this.#opens > this.#idleAt
  }

  reportIdle(): void {
    this.#idleAt = this.#opens
    this.send(encodeFrame(FrameType.idle, 0, { offset: this.#opens }))
  }

  flush(): void {
    for (const bytes of batched(this.#pending.splice(0))) this.#connection?.writer.write(bytes, () => release(bytes))
  }

  #read(fd: number): void {
    const length = readSome(fd, this.#inbound)
    if (length > 0) this.#parser.push(this.#inbound.subarray(0, length), { isBorrowed: true })
    else if (length !== WOULD_BLOCK) this.#end()
  }

  #end(): void {
    if (!this.#connection) return
    const { fd, ended } = this.#connection
    this.#reset()
    this.#connection = undefined
    whileReadable(fd, undefined)
    ended()
  }

  #receive(frame: Frame): void {
    if (typeOf(frame) === FrameType.open) this.#opens++
    if (typeOf(frame) !== FrameType.sync) this.onFrame(frame)
    else {
      this.#reset()
      this.send(syncAnswer(frame))
    }
  }

  #reset(): void {
    this.onReset()
    this.#opens = this.#idleAt = 0
    this.#pending = []
    this.#connection?.writer.discard()
  }
}
