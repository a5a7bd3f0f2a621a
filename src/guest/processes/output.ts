import type { Cancel, Clock } from '../../common/clock.ts'
import { BerthError } from '../../common/errors.ts'
import { limits } from '../../common/limits.ts'
import { adopt, release } from '../../wire/buffers.ts'
import type { ProcessExit } from '../../wire/guest-messages.ts'
import type { Kind, Stream, StreamRecord } from '../../wire/stream.ts'

const RETAINED_RECORDS = 4096

interface Reader {
  done: PromiseWithResolvers<ProcessExit>
  cancelDrop?: Cancel
}

/**
 * Hands a process's output to its readers, and keeps the tail for later ones. The process waits for its readers
 * and never loses output to them, except that one which stalls while others are ready is dropped with an error.
 * With no reader it runs freely.
 */
export class Output {
  readonly #readers = new Map<Stream, Reader>()
  readonly #tail: StreamRecord[] = []
  #tailBytes = 0
  #exit: ProcessExit | undefined
  #flowing = true

  constructor(
    private readonly clock: Pick<Clock, 'after'>,
    private readonly setFlowing: (flowing: boolean) => void,
  ) {}

  get hasReaders(): boolean {
    return this.#readers.size > 0
  }

  /** Sends the tail, then all that follows. Resolves to the exit, which so comes after all output. */
  follow(stream: Stream): Promise<ProcessExit> {
    for (const { kind, payload } of this.#tail) stream.write(kind, payload)
    if (this.#exit) return Promise.resolve(this.#exit)
    const reader: Reader = { done: Promise.withResolvers() }
    this.#readers.set(stream, reader)
    stream.onCredit = () => {
      this.#spare(reader)
      this.#regulate()
    }
    stream.whenAborted(() => this.#drop(stream, 'the reader has gone'))
    this.#regulate()
    return reader.done.promise
  }

  append(kind: Kind, bytes: Buffer): void {
    for (const stream of this.#readers.keys()) stream.write(kind, bytes)
    this.#retain(kind, bytes)
    this.#regulate()
  }

  finish(exit: ProcessExit): void {
    this.#exit = exit
    for (const reader of this.#readers.values()) {
      this.#spare(reader)
      reader.done.resolve(exit)
    }
    this.#readers.clear()
    this.#regulate()
  }

  #retain(kind: Kind, bytes: Buffer): void {
    const last = this.#tail.at(-1)
    if (last?.kind === kind && last.payload.length + bytes.length < 4096)
      last.payload = Buffer.concat([last.payload, bytes])
    else this.#tail.push({ kind, payload: adopt(Buffer.from(bytes)) })
    this.#tailBytes += bytes.length
    for (let oldest = this.#tail[0]; oldest; oldest = this.#tail[0]) {
      if (this.#tailBytes - oldest.payload.length < limits.retainedOutput && this.#tail.length <= RETAINED_RECORDS)
        break
      this.#tailBytes -= oldest.payload.length
      this.#tail.shift()
      release(oldest.payload)
    }
  }

  #regulate(): void {
    let flowing = true
    const someoneIsReady = this.#readers.keys().some((stream) => stream.backlog < 0)
    for (const [stream, reader] of this.#readers) {
      const lagging = stream.backlog > limits.readerLag
      if (lagging || !someoneIsReady) flowing = false
      if (!lagging || !someoneIsReady) this.#spare(reader)
      else reader.cancelDrop ??= this.clock.after(limits.readerStall, () => this.#drop(stream, STALLED))
    }
    if (flowing !== this.#flowing) this.setFlowing(flowing)
    this.#flowing = flowing
  }

  #spare(reader: Reader): void {
    reader.cancelDrop?.()
    reader.cancelDrop = undefined
  }

  #drop(stream: Stream, why: string): void {
    const reader = this.#readers.get(stream)
    if (!reader) return
    this.#readers.delete(stream)
    this.#spare(reader)
    reader.done.reject(new BerthError('limit_reached', why))
    this.#regulate()
  }
}

const STALLED = 'this reader stopped reading and held up others, so it was dropped; the process runs on'
