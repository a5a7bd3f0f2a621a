import { readSome, setNonBlocking, WOULD_BLOCK } from '../linux/descriptors.ts'
import { batched } from '../wire/batch.ts'
import { type Frame, FrameParser, FrameType, typeOf } from '../wire/frame.ts'
import type { FrameSink } from '../wire/link.ts'
import { countTraffic } from '../wire/spent-buffers.ts'
import { syncAnswer } from '../wire/sync.ts'
import { after, whileReadable } from './loop.ts'
import { scratch } from './scratch.ts'
import { Writer } from './writer.ts'

const RETRY_MS = 10

/** The agent's end of the socket to its bridge. A restore puts a new socket behind the same descriptor. */
export class Transport implements FrameSink {
  #pending: Frame[] = []
  readonly #writer: Writer
  readonly #parser = new FrameParser((frame) => this.#receive(frame))
  onFrame: (frame: Frame) => void = () => {}
  /** The channels of the last bridge connection are void. */
  onReset: () => void = () => {}

  constructor(private readonly fd: number) {
    setNonBlocking(fd)
    this.#writer = new Writer(fd)
    whileReadable(fd, this.#read)
  }

  send(frame: Frame): void {
    this.#pending.push(frame)
    countTraffic(frame.length)
  }

  flush(): void {
    for (const bytes of batched(this.#pending.splice(0))) this.#writer.write(bytes)
  }

  readonly #read = (): void => {
    const length = readSome(this.fd, scratch)
    if (length === WOULD_BLOCK) return
    if (length > 0) this.#parser.push(Buffer.from(scratch.subarray(0, length)))
    else {
      // The bridge is gone, and nothing will announce its successor.
      this.#reset()
      whileReadable(this.fd, undefined)
      after(RETRY_MS, () => whileReadable(this.fd, this.#read))
    }
  }

  #receive(frame: Frame): void {
    countTraffic(frame.length)
    if (typeOf(frame) !== FrameType.sync) this.onFrame(frame)
    else {
      this.#reset()
      this.send(syncAnswer(frame))
    }
  }

  #reset(): void {
    this.onReset()
    this.#pending = []
    this.#writer.discard()
  }
}
