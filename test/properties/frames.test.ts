import { describe, expect, test } from 'bun:test'
import fc from 'fast-check'
import { BerthError } from '../../src/common/errors.ts'
import { KiB, limits } from '../../src/common/limits.ts'
import { batched } from '../../src/wire/batch.ts'
import { adopt, hold, release } from '../../src/wire/buffers.ts'
import {
  capabilityOf,
  channelOf,
  encodeFrame,
  type Frame,
  FrameParser,
  FrameType,
  HEADER_BYTES,
  offsetOf,
  payloadOf,
  tagOf,
  typeOf,
  withoutCapability,
} from '../../src/wire/frame.ts'
import { AGENT_PROTOCOL } from '../../src/wire/operations.ts'
import { SyncScanner, syncAnswer, syncRequest } from '../../src/wire/sync.ts'
import { holds } from '../support/property.ts'

/** Payloads that are all zeros, or all seals, are the ones most like the framing. */
const payload = fc.oneof(
  fc.uint8Array({ maxLength: 60 }).map((bytes) => Buffer.from(bytes)),
  fc
    .tuple(fc.oneof(fc.nat(300), fc.nat(70 * KiB)), fc.constantFrom(0, 0xa5, 2))
    .map(([size, byte]) => Buffer.alloc(size, byte)),
)
const fields = fc.record(
  {
    type: fc.oneof(fc.constant(FrameType.data), fc.constantFrom(...Object.values(FrameType))),
    channel: fc.nat(2 ** 32 - 1),
    tag: fc.nat(255),
    offset: fc.maxSafeNat(),
    payload,
    capability: fc.string(),
  },
  { noNullPrototype: true },
)
const frame = fields.map(({ type, channel, ...rest }) => encodeFrame(type, channel, rest))
const frames = fc.array(frame, { maxLength: 6 })
const sizes = fc.array(fc.oneof(fc.integer({ min: 1, max: 25 }), fc.integer({ min: 1, max: 100 * KiB })), {
  maxLength: 40,
})
const nonce = fc
  .uint8Array({ minLength: 16, maxLength: 16 })
  .map((seed) => Bun.MD5.hash(seed, 'hex').slice(0, 16))
  .map((text) => Buffer.from(text))

const read = (from: Frame) => ({
  ...{ type: typeOf(from), channel: channelOf(from), tag: tagOf(from), offset: offsetOf(from) },
  ...{ payload: payloadOf(from), capability: capabilityOf(from) },
})

/** Chunks of these sizes, and then the rest. */
function* chunked(bytes: Buffer, lengths: number[]): Generator<Buffer> {
  let at = 0
  for (const length of [...lengths, bytes.length]) {
    if (at < bytes.length) yield bytes.subarray(at, at + length)
    at += length
  }
}

function parsed(bytes: Buffer, lengths: number[] = [], options?: { padding: boolean }) {
  const found: Frame[] = []
  const parser = new FrameParser((each) => {
    hold(each)
    found.push(each)
  }, options)
  try {
    for (const chunk of chunked(bytes, lengths)) {
      // Every other size of chunk is only lent, and is overwritten afterwards.
      const [given, isBorrowed] = [adopt(Buffer.from(chunk)), chunk.length % 2 === 1]
      parser.push(given, { isBorrowed })
      if (isBorrowed) given.fill(0xff)
      release(given)
    }
    return { found }
  } catch (error) {
    return { found, error }
  }
}

describe('frames', () => {
  test('read back as they were written, and the same but for the capability once that is cut off', () =>
    holds(
      fc.property(fields, (written) => {
        const encoded = encodeFrame(written.type, written.channel, written)
        expect(read(encoded)).toEqual(written)
        expect(parsed(withoutCapability(encoded)).found.map(read)).toEqual([{ ...written, capability: '' }])
      }),
    ))

  test('arrive whole and in order, however they are batched and chunked', () =>
    holds(
      fc.property(frames, sizes, fc.boolean(), (sent, lengths, padding) => {
        expect(parsed(Buffer.concat([...batched(sent)]), lengths, { padding })).toEqual({ found: sent })
      }),
    ))

  test('may be as long as the limit, and no longer', () => {
    const longest = encodeFrame(FrameType.data, 1, { payload: Buffer.alloc(limits.framePayload) })
    expect(parsed(longest, [7])).toEqual({ found: [longest] })
    expect(() => encodeFrame(FrameType.data, 1, { payload: payloadOf(longest), capability: 'x' })).toThrow('the limit')
  })

  test('that are garbage or damaged give a protocol error or sound frames, the same in any chunks', () => {
    const damaged = fc
      .tuple(frames, fc.array(fc.tuple(fc.nat(100), fc.nat(255)), { minLength: 1, maxLength: 3 }))
      .map(([sent, edits]) => {
        const bytes = Buffer.concat(sent)
        for (const [at, byte] of edits) bytes[at] = byte
        return bytes
      })
    const garbage = fc.uint8Array({ maxLength: 200, size: 'max' }).map((bytes) => Buffer.from(bytes))
    let errors = 0
    holds(
      fc.property(fc.oneof(damaged, garbage), sizes, fc.boolean(), (bytes, lengths, padding) => {
        const { found, error } = parsed(bytes, lengths, { padding })
        expect({ found, error }).toEqual({ error: undefined, ...parsed(bytes, [], { padding }) })
        if (error && ++errors) expect(error instanceof BerthError && error.code).toBe('protocol')
        for (const { type, channel, ...rest } of found.map(read)) {
          expect(Object.values(FrameType)).toContain(type)
          expect(parsed(encodeFrame(type, channel, rest)).found).toHaveLength(1)
        }
      }),
      2000,
    )
    expect(errors).toBeGreaterThan(500)
  })
})

describe('a connection that was cut at any byte', () => {
  /** Places in the header, at the very end, and anywhere. */
  const place = fc.oneof(fc.nat(HEADER_BYTES + 2), fc.constant(-1), fc.nat())
  const cutAt = (whole: Frame, at: number) => whole.subarray(0, at % whole.length)

  function expectAgentRecovers(before: Frame[], half: Buffer, key: Buffer, after: Frame[], lengths: number[]): void {
    const sync = encodeFrame(FrameType.sync, 0, { payload: key })
    const bytes = Buffer.concat([...before, half, syncRequest(key), ...after])
    expect(parsed(bytes, lengths)).toEqual({ found: [...before, sync, ...after] })
  }

  test('towards the agent: it drops the half frame, and reads the sync and all that follows', () =>
    holds(
      fc.property(frames, frame, place, nonce, frames, sizes, (before, cut, at, key, after, lengths) =>
        expectAgentRecovers(before, cutAt(cut, at), key, after, lengths),
      ),
    ))

  test('towards the agent: so too for every cut in the header of the longest frames, and in a sync itself', () => {
    const key = Buffer.alloc(16, 1)
    for (const size of [limits.framePayload, limits.framePayload - 1]) {
      const longest = encodeFrame(FrameType.data, 1, { payload: Buffer.alloc(size, 0xa5) })
      for (let at = -2; at <= HEADER_BYTES + 1; at++) expectAgentRecovers([], cutAt(longest, at), key, [], [])
    }
    for (let at = -40; at < 0; at++) expectAgentRecovers([], cutAt(syncRequest(key), at), key, [], [])
  })

  test('from the agent: the bridge skips all before the answer to its own nonce, and nothing after', () =>
    holds(
      fc.property(frame, place, nonce, nonce, frames, sizes, (cut, at, older, key, after, lengths) => {
        fc.pre(!older.equals(key))
        const answerTo = (asked: Buffer) => syncAnswer(parsed(syncRequest(asked)).found[0] as Frame)
        const stale = [cut.subarray(at % cut.length), answerTo(older), cutAt(cut, at)]
        const scanner = new SyncScanner(key)
        let protocol: number | undefined
        const rest: Buffer[] = []
        // The stale bytes come whole, so that the small chunks fall on the answer.
        const fresh = chunked(Buffer.concat([answerTo(key), ...after]), lengths)
        for (const chunk of [...stale, ...fresh]) {
          const answer = protocol === undefined ? scanner.push(chunk) : { protocol, rest: chunk }
          protocol = answer?.protocol
          if (answer) rest.push(answer.rest)
        }
        expect(protocol).toBe(AGENT_PROTOCOL)
        expect(parsed(Buffer.concat(rest), [], { padding: false })).toEqual({ found: after })
      }),
    ))
})
