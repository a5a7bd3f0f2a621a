import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { Relay } from '../../src/bridge/relay.ts'
import { hasCode } from '../../src/common/errors.ts'
import { limits, SECOND } from '../../src/common/limits.ts'
import {
  capabilityOf,
  channelOf,
  encodeFrame,
  type Frame,
  FrameType,
  jsonOf,
  NOT_FORWARDED,
  tagOf,
  typeOf,
} from '../../src/wire/frame.ts'
import { operations } from '../../src/wire/operations.ts'
import { endOf } from '../../src/wire/stream.ts'
import { ManualClock } from '../support/manual-clock.ts'
import { holds } from '../support/property.ts'

class Rig {
  readonly clock = new ManualClock()
  readonly toGuest: Frame[] = []
  readonly toManager: Frame[] = []
  readonly manager = { send: (frame: Frame) => this.toManager.push(frame) }
  frozen = false
  readonly relay = new Relay({ send: (frame) => this.toGuest.push(frame), backlog: 0 }, this.clock, (frozen) => {
    this.frozen = frozen
  })

  constructor() {
    this.relay.connect(this.manager)
  }

  static serving(): Rig {
    const rig = new Rig()
    rig.relay.lease(SECOND)
    rig.relay.open()
    return rig
  }

  open(channel: number, tag: number = operations.readFile.code, offset = 0): void {
    this.relay.fromManager(encodeFrame(FrameType.open, channel, { tag, offset, capability: 'secret' }))
  }
}

const span = fc.integer({ min: 1, max: 12 * SECOND })
const event = fc.oneof(
  fc.tuple(fc.constantFrom('lease', 'advance', 'suspend'), span),
  fc.tuple(fc.constantFrom('open', 'open', 'fence', 'reconnect', 'request', 'request', 'traffic'), fc.constant(0)),
)

test("a caller's bytes pass, either way, only on a stream that no fence, lapse or new manager has cut", () =>
  holds(
    fc.property(fc.array(event, { maxLength: 60, size: 'max' }), (events) => {
      const rig = new Rig()
      const { relay, clock, toGuest, toManager } = rig
      const model = { open: false, fenced: true, leaseEnds: 0 }
      /** Each admitted stream's next offset from the guest. */
      const streams = new Map<number, number>()
      const cut = new Set<number>()
      const lapsed = () => !model.fenced && clock.uptime() >= model.leaseEnds
      const dataOn = (frames: Frame[]) =>
        frames
          .splice(0)
          .filter((frame) => typeOf(frame) === FrameType.data)
          .map(channelOf)

      for (const [channel, [name, ms]] of events.entries()) {
        if (name === 'lease') {
          // An answer may be overtaken, and name a time that has passed.
          relay.lease(clock.uptime() + ms - 2 * SECOND)
          model.leaseEnds = Math.max(model.leaseEnds, clock.uptime() + ms - 2 * SECOND)
        } else if (name === 'advance' || name === 'suspend') clock[name](ms)
        else if (name === 'open' || name === 'fence') {
          relay[name]()
          Object.assign(model, { open: name === 'open', fenced: name === 'fence' })
        } else if (name === 'reconnect') {
          relay.connect(rig.manager)
          model.open = false
        } else if (name === 'request') {
          rig.open(channel)
          if (model.open && !lapsed()) {
            expect(capabilityOf(toGuest.pop() as Frame)).toBe('')
            streams.set(channel, 0)
          } else expect(toManager.pop()).toEqual(encodeFrame(FrameType.detach, channel, { tag: NOT_FORWARDED }))
          expect(toGuest.filter((frame) => typeOf(frame) === FrameType.open)).toEqual([])
        } else {
          for (const [stream, offset] of streams) {
            const frame = encodeFrame(FrameType.data, stream, { offset, payload: 'x' })
            streams.set(stream, endOf(frame))
            relay.fromGuest(frame)
            relay.fromManager(frame)
          }
          const live = lapsed() ? [] : [...streams.keys()].filter((stream) => !cut.has(stream))
          expect([dataOn(toGuest), dataOn(toManager)]).toEqual([live, live])
        }
        // After a suspend the relay must notice at its first frame, and otherwise within five seconds.
        if (name === 'suspend' && lapsed()) {
          const [stream, offset] = [...streams].at(-1) ?? []
          if (ms % 3 === 0) clock.advance(5 * SECOND)
          else if (ms % 3 === 1 && stream !== undefined)
            relay.fromGuest(encodeFrame(FrameType.data, stream, { offset }))
          else relay.fromManager(encodeFrame(FrameType.ack, 999))
        }
        if (name === 'advance' && lapsed()) clock.advance(5 * SECOND)
        expect(rig.frozen).toBe(lapsed())
        if (!model.open || lapsed()) for (const stream of streams.keys()) cut.add(stream)
      }
    }),
    1000,
  ))

test('the guest freezes as its lease ends, and not before', () =>
  holds(
    fc.property(fc.integer({ min: 2 * SECOND, max: 100 * SECOND }), (until) => {
      const rig = Rig.serving()
      rig.relay.lease(until)
      rig.clock.advance(until - 1)
      expect(rig.frozen).toBe(false)
      rig.clock.advance(2)
      expect(rig.frozen).toBe(true)
    }),
    100,
  ))

test('whatever an agent sends, its manager hears no verdict, no gap and nothing beyond credit', () => {
  const PAYLOAD = Buffer.alloc(limits.framePayload)
  const move = fc.record({
    type: fc.oneof(
      { weight: 30, arbitrary: fc.constant(FrameType.data) },
      fc.constantFrom(...Object.values(FrameType)),
    ),
    channel: fc.oneof({ weight: 30, arbitrary: fc.constantFrom(1, 2) }, fc.nat(3)),
    skew: fc.oneof({ weight: 30, arbitrary: fc.constant(0) }, fc.integer({ min: -200, max: 200 })),
    size: fc.oneof(fc.nat(100), fc.nat(limits.framePayload)),
    acknowledged: fc.boolean(),
  })
  holds(
    fc.property(fc.nat(2 ** 40), fc.array(move, { maxLength: 30, size: 'max' }), (start, moves) => {
      const rig = Rig.serving()
      const { relay, toManager } = rig
      const streams = new Map([1, 2].map((channel) => [channel, { next: start, granted: start }]))
      for (const channel of streams.keys()) rig.open(channel, operations.readFile.code, start)
      for (const { type, channel, skew, size, acknowledged } of moves) {
        const stream = streams.get(channel)
        const offset = Math.max(0, (stream?.next ?? 0) + skew)
        const frame = encodeFrame(type, channel, { offset, payload: PAYLOAD.subarray(0, size) })
        const isFair = stream?.next === offset && offset < stream.granted + limits.streamWindow
        try {
          relay.fromGuest(frame)
        } catch (error) {
          expect([hasCode(error, 'protocol'), toManager.length, type === FrameType.data && isFair]).toEqual([
            true,
            0,
            false,
          ])
          return
        }
        expect(toManager.splice(0).length).toBe(stream && type !== FrameType.idle ? 1 : 0)
        if (type === FrameType.idle) continue
        expect<number[]>([FrameType.data, FrameType.ack, FrameType.close]).toContain(type)
        if (type === FrameType.close) streams.delete(channel)
        if (type !== FrameType.data || !stream) continue
        expect(isFair).toBe(true)
        stream.next = endOf(frame)
        if (!acknowledged) continue
        stream.granted = stream.next
        relay.fromManager(encodeFrame(FrameType.ack, channel, { offset: stream.next }))
      }
    }),
  )
})

test("callers are refused past the limit on streams, while the manager's own still pass", () => {
  const rig = Rig.serving()
  for (let channel = 1; channel <= limits.streamsPerSandbox + 1; channel++) rig.open(channel)
  expect(rig.toManager.map((frame) => [channelOf(frame), jsonOf(frame)])).toEqual([
    [limits.streamsPerSandbox + 1, expect.objectContaining({ code: 'limit_reached' })],
  ])
  rig.open(9999, operations.relieveMemory.code)
  expect(tagOf(rig.toGuest.at(-1) as Frame)).toBe(operations.relieveMemory.code)
})

test('a guest is frozen for idleness only if no open has crossed its report, and any open thaws it', () =>
  holds(
    fc.property(
      fc.array(fc.constantFrom('open', 'close', 'hear', 'report', 'arrive'), { maxLength: 40, size: 'max' }),
      (steps) => {
        const rig = Rig.serving()
        const agent = { heard: 0, reportedAt: 0, reports: [] as number[] }
        let [opened, closed, standing] = [0, 0, false]
        for (const step of steps) {
          if (step === 'open') rig.open(++opened)
          if (step === 'open') standing = false
          if (step === 'close' && closed < opened) rig.relay.fromManager(encodeFrame(FrameType.close, ++closed))
          if (step === 'hear') agent.heard = opened
          if (step === 'report' && agent.heard > agent.reportedAt) {
            agent.reportedAt = agent.heard
            agent.reports.push(agent.heard)
          }
          if (step === 'arrive' && agent.reports.length > 0) {
            standing = agent.reports[0] === opened
            rig.relay.fromGuest(encodeFrame(FrameType.idle, 0, { offset: agent.reports.shift() }))
          }
          rig.relay.review()
          expect(rig.frozen).toBe(standing && closed === opened)
        }
      },
    ),
  ))
