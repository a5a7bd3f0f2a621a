import { BerthError, reviveGuestError } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import { parseJson } from '../common/parse.ts'
import { allocate, hold, LARGE, release } from './buffers.ts'
import {
  encodeFrame,
  type Frame,
  FrameType,
  HEADER_BYTES,
  offsetOf,
  onChannel,
  payloadOf,
  sealed,
  tagOf,
  typeOf,
} from './frame.ts'
import type { FrameSink } from './link.ts'

/** `message`, `end` and `failure` hold JSON; the others hold users' bytes. The last two finish a direction. */
export const Kind = { message: 0, bytes: 1, stderr: 2, terminal: 3, end: 4, failure: 5 } as const
export type Kind = (typeof Kind)[keyof typeof Kind]

export interface StreamRecord {
  kind: Kind
  payload: Buffer
}

export const jsonIn = (record: StreamRecord) => parseJson(record.payload, 'a message from the sandbox', 'protocol')

/** Each record is charged for its bookkeeping too, so a window cannot hold a million empty ones. */
const RECORD_OVERHEAD = 128
export const ACKNOWLEDGE_EVERY = limits.streamWindow / 4
const costOf = (payloadBytes: number) => payloadBytes + RECORD_OVERHEAD
/** Where the record after this data frame's starts. */
export const endOf = (frame: Frame) => offsetOf(frame) + costOf(frame.length - HEADER_BYTES - 1)

/**
 * One end of an operation: numbered records each way, under credit. It keeps what the other end has not
 * acknowledged and drops what it has already received, so it can be attached to any number of paths in turn.
 */
export class Stream {
  #sink: FrameSink | undefined
  #channel = 0

  #unacknowledged: Frame[] = []
  /** How many of those went out on the current path. */
  #transmitted = 0
  #sent = 0
  #acknowledged = 0
  #writable: PromiseWithResolvers<void> | undefined

  #inbox: StreamRecord[] = []
  #received = 0
  #consumed = 0
  #granted = 0
  #readable: PromiseWithResolvers<StreamRecord> | undefined

  #aborted: Error | undefined
  #onAbort: ((reason: Error) => void) | undefined
  /** Called whenever the other end grants credit. */
  onCredit: (() => void) | undefined

  get consumed(): number {
    return this.#consumed
  }

  /** True until the other end has sent a record. */
  get isSilent(): boolean {
    return this.#received === 0
  }

  get hasSent(): boolean {
    return this.#sent > 0
  }

  get isAborted(): boolean {
    return this.#aborted !== undefined
  }

  /** How far the writer is ahead of its credit. Negative while credit is left. */
  get backlog(): number {
    return this.#sent - this.#acknowledged - limits.streamWindow
  }

  /** Queues bytes whatever the credit. A writer that can wait calls `writable` in between. */
  write(kind: Kind, ...parts: Uint8Array[]): void {
    let left = parts.reduce((sum, { length }) => sum + length, 0)
    for (let [index, from] = [0, 0]; left > 0; left -= limits.recordPayload) {
      const frame = allocate(HEADER_BYTES + Math.min(left, limits.recordPayload) + 1)
      for (let at = HEADER_BYTES; at < frame.length - 1; ) {
        const part = parts[index] as Uint8Array
        const piece = part.subarray(from, from + frame.length - 1 - at)
        frame.set(piece, at)
        at += piece.length
        from += piece.length
        if (from === part.length) [index, from] = [index + 1, 0]
      }
      this.#queue(sealed(frame, FrameType.data, kind, this.#sent))
    }
  }

  /** Like `write`, but `read` fills a record in place. Returns its count. Nothing is sent for 0. */
  writeFrom(kind: Kind, atMost: number, read: (into: Buffer) => number): number {
    const room = allocate(HEADER_BYTES + Math.min(atMost, limits.recordPayload) + 1)
    const length = read(room.subarray(HEADER_BYTES, -1))
    if (length >= LARGE && length * 2 > room.length) {
      this.#queue(sealed(room.subarray(0, HEADER_BYTES + length + 1), FrameType.data, kind, this.#sent))
    } else {
      if (length > 0) this.write(kind, room.subarray(HEADER_BYTES, HEADER_BYTES + length))
      release(room)
    }
    return length
  }

  send(message: unknown): void {
    this.#enqueue(Kind.message, JSON.stringify(message))
  }

  end(result: unknown = null): void {
    this.#enqueue(Kind.end, JSON.stringify(result))
  }

  fail(error: BerthError): void {
    this.#enqueue(Kind.failure, JSON.stringify(error))
  }

  /** Settles when there is credit, or fails when the stream is aborted. */
  async writable(): Promise<void> {
    if (this.#aborted) throw this.#aborted
    if (this.backlog < 0) return
    this.#writable ??= Promise.withResolvers()
    await this.#writable.promise
  }

  /** The next record, for one reader at a time, who may `release` its payload. A `failure` record is thrown. */
  async next(): Promise<StreamRecord> {
    let record = this.#inbox.shift()
    if (record) this.#consume(record)
    else {
      if (this.#aborted) throw this.#aborted
      this.#readable = Promise.withResolvers()
      record = await this.#readable.promise
    }
    if (record.kind === Kind.failure) throw reviveGuestError(jsonIn(record))
    return record
  }

  /** Moves to a new path, and sends again all that is unacknowledged. */
  attach(sink: FrameSink, channel: number): void {
    this.#sink = sink
    this.#channel = channel
    this.#granted = this.#consumed
    this.#transmit()
  }

  detach(): void {
    this.#sink = undefined
    // The old path may still hold these in a write queue, so the next one renumbers copies.
    this.#unacknowledged = this.#unacknowledged.map((frame, i) => (i < this.#transmitted ? Buffer.from(frame) : frame))
    this.#transmitted = 0
  }

  /** Takes a `data` or `ack` frame. Throws a `protocol` error if the other end cheats. */
  receive(frame: Frame): void {
    const offset = offsetOf(frame)
    if (typeOf(frame) === FrameType.ack) this.acknowledged(offset)
    else if (offset > this.#received) throw new BerthError('protocol', 'the stream skipped a record')
    else if (offset >= this.#granted + limits.streamWindow) throw new BerthError('protocol', 'data beyond its credit')
    else if (tagOf(frame) > Kind.failure) throw new BerthError('protocol', 'a record of an unknown kind')
    else if (offset === this.#received) this.#accept(frame)
  }

  acknowledged(offset: number): void {
    if (offset > this.#sent) throw new BerthError('protocol', 'an acknowledgement of data that was never sent')
    if (offset <= this.#acknowledged) return
    this.#acknowledged = offset
    const kept = this.#unacknowledged.findIndex((frame) => endOf(frame) > offset)
    const dropped = this.#unacknowledged.splice(0, kept < 0 ? Infinity : kept)
    for (const frame of dropped) release(frame)
    this.#transmitted = Math.max(0, this.#transmitted - dropped.length)
    this.#transmit()
    if (this.backlog < 0) {
      this.#writable?.resolve()
      this.#writable = undefined
    }
    this.onCredit?.()
  }

  /** Tells the other end how much has been consumed. */
  grant(): void {
    this.#granted = this.#consumed
    this.#sink?.send(encodeFrame(FrameType.ack, this.#channel, { offset: this.#consumed }))
  }

  /** Ends the stream at this end. Records already received can still be read. */
  abort(reason: Error): void {
    if (this.#aborted) return
    this.#aborted = reason
    this.#sink = undefined
    this.#unacknowledged = []
    this.#readable?.reject(reason)
    this.#writable?.reject(reason)
    this.#onAbort?.(reason)
  }

  whenAborted(cleanUp: (reason: Error) => void): void {
    if (this.#aborted) cleanUp(this.#aborted)
    else this.#onAbort = cleanUp
  }

  #enqueue(kind: Kind, payload: string): void {
    this.#queue(encodeFrame(FrameType.data, 0, { tag: kind, offset: this.#sent, payload }))
  }

  #queue(frame: Frame): void {
    if (this.#aborted) return
    this.#sent = endOf(frame)
    this.#unacknowledged.push(frame)
    this.#transmit()
  }

  #transmit(): void {
    while (this.#sink) {
      const frame = this.#unacknowledged[this.#transmitted]
      if (!frame || offsetOf(frame) >= this.#acknowledged + limits.streamWindow) return
      this.#transmitted++
      this.#sink.send(onChannel(frame, this.#channel))
    }
  }

  #accept(frame: Frame): void {
    this.#received = endOf(frame)
    const record = { kind: tagOf(frame) as Kind, payload: payloadOf(frame) }
    const reader = this.#readable
    this.#readable = undefined
    // A small record must not keep a whole socket read alive while it waits.
    if (!reader && frame.length * 8 < frame.buffer.byteLength) record.payload = Buffer.from(record.payload)
    else hold(frame)
    if (reader) {
      this.#consume(record)
      reader.resolve(record)
    } else this.#inbox.push(record)
  }

  #consume(record: StreamRecord): void {
    this.#consumed += costOf(record.payload.length)
    if (this.#consumed - this.#granted >= ACKNOWLEDGE_EVERY) this.grant()
  }
}

/** Reads a stream to its end and returns the result, handing any other record to `onRecord`. */
export async function readToEnd(stream: Stream, onRecord?: (record: StreamRecord) => unknown): Promise<unknown> {
  for (;;) {
    const record = await stream.next()
    if (record.kind === Kind.end) return jsonIn(record)
    if (!onRecord) throw new BerthError('protocol', 'a record came where only a result can')
    await onRecord(record)
  }
}
