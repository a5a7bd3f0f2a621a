import { encodeFrame, type Frame, FrameType, MAX_FRAME_BYTES, payloadOf } from './frame.ts'
import { AGENT_PROTOCOL } from './operations.ts'

// A restored agent may have been cut off in the middle of a frame, in either direction. The bridge ends the frame
// that the agent was reading with zeros, and discards what the agent writes until its nonce comes back.

export const syncRequest = (nonce: Buffer): Buffer =>
  Buffer.concat([Buffer.alloc(MAX_FRAME_BYTES), encodeFrame(FrameType.sync, 0, { payload: nonce })])

export const syncAnswer = (request: Frame): Frame =>
  encodeFrame(FrameType.sync, 0, { payload: Buffer.concat([payloadOf(request), Buffer.of(AGENT_PROTOCOL)]) })

/** Looks for the answer to one nonce in a byte stream that may start anywhere. */
export class SyncScanner {
  #tail: Buffer = Buffer.alloc(0)

  constructor(private readonly nonce: Buffer) {}

  /** Returns the agent's protocol version and the bytes after the answer, once it has come. */
  push(chunk: Buffer): { protocol: number; rest: Buffer } | undefined {
    const bytes = Buffer.concat([this.#tail, chunk])
    const answerBytes = this.nonce.length + 2
    const at = bytes.indexOf(this.nonce)
    if (at >= 0 && at + answerBytes <= bytes.length) {
      return { protocol: bytes[at + this.nonce.length] as number, rest: bytes.subarray(at + answerBytes) }
    }
    this.#tail = bytes.subarray(-answerBytes)
    return undefined
  }
}
