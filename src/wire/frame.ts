import { BerthError } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import { parseJson } from '../common/parse.ts'
import { adopt, allocate, LARGE, release } from './buffers.ts'

/**
 * One frame, whole, as it travels (little-endian):
 *
 *     0 type   1 tag   2 capability length   4 payload length   8 channel   12 offset   20 payload   end: seal
 *
 * No frame starts or ends with a zero byte. So a run of zeros spoils a half-received frame and is then skipped,
 * which lets a new sender take over a connection that was cut at any byte.
 *
 * A large `data` frame is only lent. Whoever is handed one must `hold` it before returning, to use it later.
 */
export type Frame = Buffer

export const FrameType = {
  /** Starts or resumes a stream. Tag: the operation. Offset: what the opener has consumed. */
  open: 1,
  /** One record of a stream. Tag: its kind. */
  data: 2,
  /** All before the offset is consumed, which also grants credit. */
  ack: 3,
  /** The stream is over. From the agent, it carries an error. */
  close: 4,
  /** A newer capability for an open stream. */
  renew: 5,
  /** A hop's verdict. The bridge lets no guest send one. */
  refuse: 6,
  /** The path is gone but the stream may live on. Never a verdict. */
  detach: 7,
  /** Bridge and agent agree on a frame boundary. */
  sync: 8,
  call: 9,
  reply: 10,
  ping: 11,
  /** From the agent: nothing can happen in the guest until the next open. Offset: the opens since the last sync. */
  idle: 12,
} as const
export type FrameType = (typeof FrameType)[keyof typeof FrameType]

/** The tag of a `refuse` or `detach` frame whose `open` never went on towards the guest. */
export const NOT_FORWARDED = 1

export const HEADER_BYTES = 20
export const MAX_FRAME_BYTES = HEADER_BYTES + limits.framePayload + 1
const SEAL = 0xa5
const EMPTY = Buffer.alloc(0)

export const typeOf = (frame: Frame) => frame[0] as FrameType
export const tagOf = (frame: Frame) => frame[1] as number
export const channelOf = (frame: Frame) => frame.readUInt32LE(8)
export const offsetOf = (frame: Frame) => frame.readDoubleLE(12)
const capabilityStart = (frame: Frame) => frame.length - 1 - frame.readUInt16LE(2)
export const payloadOf = (frame: Frame) => frame.subarray(HEADER_BYTES, capabilityStart(frame))
export const capabilityOf = (frame: Frame) => frame.toString('latin1', capabilityStart(frame), frame.length - 1)
export const jsonOf = (frame: Frame) => parseJson(payloadOf(frame), "a frame's payload", 'protocol')

/** Relays renumber frames in place. */
export function onChannel(frame: Frame, channel: number): Frame {
  frame.writeUInt32LE(channel, 8)
  return frame
}

interface Fields {
  tag?: number
  offset?: number
  payload?: Uint8Array | string
  capability?: string
}

export function encodeFrame(type: FrameType, channel: number, fields: Fields = {}): Frame {
  const { tag = 0, offset = 0, payload = EMPTY, capability = '' } = fields
  const size = typeof payload === 'string' ? Buffer.byteLength(payload) : payload.length
  const length = size + capability.length
  if (length > limits.framePayload) throw new BerthError('too_large', `a message of ${length} bytes is over the limit`)
  const frame = allocate(HEADER_BYTES + length + 1)
  if (typeof payload === 'string') frame.write(payload, HEADER_BYTES)
  else frame.set(payload, HEADER_BYTES)
  if (capability) frame.write(capability, HEADER_BYTES + size, 'latin1')
  return sealed(frame, type, tag, offset, channel, capability.length)
}

/** Makes a frame of bytes whose payload is already in place. */
export function sealed(
  frame: Buffer,
  type: FrameType,
  tag: number,
  offset: number,
  channel = 0,
  capability = 0,
): Frame {
  frame[0] = type
  frame[1] = tag
  frame.writeUInt16LE(capability, 2)
  frame.writeUInt32LE(frame.length - HEADER_BYTES - 1, 4)
  frame.writeUInt32LE(channel, 8)
  frame.writeDoubleLE(offset, 12)
  frame[frame.length - 1] = SEAL
  return frame
}

/** Cuts the capability off in place: a guest never sees one. */
export function withoutCapability(frame: Frame): Frame {
  const end = capabilityStart(frame)
  frame.writeUInt16LE(0, 2)
  frame.writeUInt32LE(end - HEADER_BYTES, 4)
  frame[end] = SEAL
  return frame.subarray(0, end + 1)
}

const malformed = (what: string) => new BerthError('protocol', `malformed frame: ${what}`)

function frameSize(bytes: Buffer, at: number): number {
  const length = bytes.readUInt32LE(at + 4)
  if ((bytes[at] as number) > FrameType.idle) throw malformed(`unknown type ${bytes[at]}`)
  if (length > limits.framePayload) throw malformed(`a payload of ${length} bytes is over the limit`)
  return HEADER_BYTES + length + 1
}

const isLent = (frame: Frame) => frame.length >= LARGE && typeOf(frame) === FrameType.data

/** Cuts a byte stream into frames. They may share memory with the chunks pushed, unless those are only borrowed. */
export class FrameParser {
  /** Room for a header that is still arriving, and then for its whole frame. */
  #partial: Buffer | undefined
  #filled = 0

  /** Without `padding`, zeros between frames and frames spoiled by them are malformed, so neither can be a flood. */
  constructor(
    private readonly onFrame: (frame: Frame) => void,
    private readonly options = { padding: true },
  ) {}

  /** Throws a `protocol` error on malformed input, after which the connection is useless. */
  push(chunk: Buffer, { isBorrowed = false } = {}): void {
    let at = 0
    while (at < chunk.length) {
      if (this.#partial) at += this.#fill(this.#partial, chunk, at)
      else if (chunk[at] === 0) {
        if (!this.options.padding) throw malformed('it starts with a zero')
        at = skipZeros(chunk, at)
      } else {
        const size = chunk.length - at < HEADER_BYTES ? HEADER_BYTES : frameSize(chunk, at)
        if (at + size > chunk.length) {
          this.#partial = allocate(size)
          this.#filled = 0
        } else {
          at += size
          const frame = chunk.subarray(at - size, at)
          if (isBorrowed || (chunk.length >= LARGE && !isLent(frame))) this.#emitOwn(adopt(Buffer.from(frame)))
          else this.#emit(frame)
        }
      }
    }
  }

  #fill(partial: Buffer, chunk: Buffer, at: number): number {
    const copied = chunk.copy(partial, this.#filled, at)
    this.#filled += copied
    if (this.#filled < partial.length) return copied
    if (partial.length === HEADER_BYTES) {
      this.#partial = allocate(frameSize(partial, 0))
      this.#partial.set(partial)
    } else {
      this.#partial = undefined
      this.#emitOwn(partial)
    }
    return copied
  }

  #emitOwn(frame: Frame): void {
    this.#emit(frame)
    if (isLent(frame)) release(frame)
  }

  #emit(frame: Frame): void {
    const seal = frame[frame.length - 1]
    if (seal === 0 && this.options.padding) return
    if (seal !== SEAL) throw malformed('it does not end where its length says')
    if (capabilityStart(frame) < HEADER_BYTES) throw malformed('its capability is longer than its payload')
    const offset = offsetOf(frame)
    if (!Number.isSafeInteger(offset) || offset < 0) throw malformed('its offset is not a position')
    this.onFrame(frame)
  }
}

const ZEROS = Buffer.alloc(4096)

function skipZeros(chunk: Buffer, start: number): number {
  let at = start
  while (ZEROS.equals(chunk.subarray(at, at + ZEROS.length))) at += ZEROS.length
  while (chunk[at] === 0) at++
  return at
}
