import { expect, test } from 'bun:test'
import { setImmediate } from 'node:timers/promises'
import fc from 'fast-check'
import { Relay } from '../../src/bridge/relay.ts'
import { KiB, limits } from '../../src/common/limits.ts'
import { type Handlers, StreamTable } from '../../src/guest/stream-table.ts'
import { hold, release } from '../../src/wire/buffers.ts'
import { channelOf, encodeFrame, type Frame, FrameType, offsetOf, payloadOf, typeOf } from '../../src/wire/frame.ts'
import { type Opening, operations } from '../../src/wire/operations.ts'
import { endOf, Kind, Stream } from '../../src/wire/stream.ts'
import { ManualClock } from '../support/manual-clock.ts'
import { holds } from '../support/property.ts'

/** All that one direction may hold: its window, and the record that crosses the window's end. */
const BOUND = limits.streamWindow + limits.recordPayload + KiB
const SOURCE = Buffer.from(Uint32Array.from({ length: limits.recordPayload / 2 }, (_, index) => index).buffer)

/** Writes its records when it has credit, and reads when it is told to. */
class Party {
  readonly read: Buffer[] = []
  readonly records: Buffer[]
  written = 0
  #reading = false

  constructor(
    readonly stream: Stream,
    sizes: number[],
  ) {
    this.records = sizes.map((size, index) => SOURCE.subarray(index * 4, index * 4 + size))
  }

  write(count: number): void {
    for (const record of this.records.slice(this.written, this.written + count)) {
      if (this.stream.backlog >= 0) return
      this.stream.write(Kind.bytes, record)
      this.written++
    }
  }

  async take(count: number): Promise<void> {
    for (let taken = 0; taken < count && !this.#reading; taken++) {
      this.#reading = true
      void this.stream.next().then(({ payload }) => {
        this.read.push(Buffer.from(payload))
        release(payload)
        this.#reading = false
      })
      await setImmediate()
    }
  }

  /** Bytes written that the other party has not read. */
  aheadOf(other: Party): number {
    return this.records.slice(other.read.length, this.written).reduce((sum, { length }) => sum + length, 0)
  }
}

/** A caller's stream, joined to the agent's through a real relay and stream table, by queues that a test empties. */
class Path {
  readonly caller: Party
  guest!: Party
  runs = 0
  readonly #clock = new ManualClock()
  readonly #queues = { toBridge: [], toGuest: [], fromGuest: [], toCaller: [] } as Record<Queue, Frame[]>
  readonly #table: StreamTable
  #relay!: Relay
  #attempt = 0

  constructor(up: number[], down: number[]) {
    this.caller = new Party(new Stream(), up)
    const sendInput = (_: unknown, stream: Stream) => {
      this.runs++
      this.guest = new Party(stream, down)
      return new Promise(() => {})
    }
    this.#table = new StreamTable(this.#sink('fromGuest'), this.#clock, { sendInput } as unknown as Handlers)
    this.#table.assume('history', true)
    this.move()
  }

  async deliver(queue: Queue, count: number): Promise<void> {
    for (const frame of this.#queues[queue].splice(0, count)) {
      if (queue === 'toBridge') this.#relay.fromManager(frame)
      else if (queue === 'toGuest') this.#table.receive(frame)
      else if (queue === 'fromGuest') this.#relay.fromGuest(frame)
      else if (channelOf(frame) === this.#attempt) {
        expect<number[]>([FrameType.data, FrameType.ack]).toContain(typeOf(frame))
        this.caller.stream.receive(frame)
      }
      release(frame)
    }
    await setImmediate()
  }

  /** The link to the worker fails. What the bridge and the guest had on the way to each other still arrives. */
  loseLink(): void {
    this.#queues.toBridge = []
    this.#relay.fromManager(encodeFrame(FrameType.detach, this.#attempt))
    this.#reopen()
  }

  /** The guest gets a new bridge, and all that was on the way is lost. */
  move(): void {
    for (const queue of QUEUES) this.#queues[queue] = []
    this.#table.detachAll()
    this.#relay = new Relay({ ...this.#sink('toGuest'), backlog: 0 }, this.#clock, () => {})
    this.#relay.connect(this.#sink('toCaller'))
    this.#relay.lease(1)
    this.#relay.open()
    this.#reopen()
  }

  #reopen(): void {
    const { stream } = this.caller
    const attempt = ++this.#attempt
    const name = { edge: { name: 'edge', boot: 1 }, number: 1, attempt, floor: 1, history: 'history' }
    const payload = JSON.stringify({ name, args: {} } satisfies Opening)
    const sink = this.#sink('toBridge')
    stream.detach()
    sink.send(
      encodeFrame(FrameType.open, attempt, { tag: operations.sendInput.code, offset: stream.consumed, payload }),
    )
    stream.attach(sink, attempt)
  }

  /** Frames are queued as they are, as a socket's write queue holds them. */
  #sink(queue: Queue) {
    const send = (frame: Frame) => {
      hold(frame)
      this.#queues[queue].push(frame)
    }
    return { send }
  }
}

const QUEUES = ['toBridge', 'toGuest', 'fromGuest', 'toCaller'] as const
type Queue = (typeof QUEUES)[number]

const sizes = fc.array(
  fc.oneof(
    fc.integer({ min: 1, max: 100 }),
    fc.integer({ min: 1, max: limits.recordPayload }),
    fc.constant(limits.recordPayload),
  ),
  { maxLength: 40, size: 'max' },
)
const count = fc.integer({ min: 1, max: 8 })
const step = fc.oneof(
  { weight: 10, arbitrary: fc.tuple(fc.constantFrom(...QUEUES), count) },
  { weight: 8, arbitrary: fc.tuple(fc.constantFrom('caller', 'guest'), fc.constantFrom('write', 'take'), count) },
  { weight: 1, arbitrary: fc.constantFrom('loseLink', 'move') },
)

test('any schedule of lost paths delivers every record once, in order, within the window, and runs once', () =>
  holds(
    fc.asyncProperty(sizes, sizes, fc.array(step, { maxLength: 400, size: 'max' }), async (up, down, steps) => {
      const path = new Path(up, down)
      const expectBounded = () => {
        if (path.guest)
          expect(Math.max(path.caller.aheadOf(path.guest), path.guest.aheadOf(path.caller))).toBeLessThan(BOUND)
      }
      for (const action of steps) {
        if (typeof action === 'string') path[action]()
        else if (action.length === 2) await path.deliver(...action)
        else await path[action[0]]?.[action[1]](action[2])
        expectBounded()
      }
      // Left alone, it must finish: each round moves at least one record each way.
      for (let round = 0; round < Math.max(up.length, down.length) + 4; round++) {
        for (const queue of QUEUES) await path.deliver(queue, Infinity)
        for (const party of [path.caller, path.guest])
          for (const act of ['write', 'take'] as const) await party[act](Infinity)
        expectBounded()
      }
      const same = (read: Buffer[], written: Buffer[]) => Bun.deepEquals(read, written)
      expect([same(path.guest.read, path.caller.records), same(path.caller.read, path.guest.records)]).toEqual([
        true,
        true,
      ])
      expect(path.runs).toBe(1)
    }),
    150,
  ))

test('a writer that ignores its credit still sends only a window, and an abort fails all who wait', () =>
  holds(
    fc.asyncProperty(sizes, async (lengths) => {
      const sent: Frame[] = []
      const stream = new Stream()
      stream.attach({ send: (frame) => sent.push(frame) }, 1)
      for (const length of [...lengths, ...Array(5).fill(limits.recordPayload)])
        stream.write(Kind.bytes, SOURCE.subarray(0, length))
      const last = sent.at(-1) as Frame
      expect([offsetOf(last) < limits.streamWindow, endOf(last) >= limits.streamWindow]).toEqual([true, true])
      const waits = Promise.allSettled([stream.writable(), stream.next()])
      const reason = new Error('aborted')
      stream.abort(reason)
      expect<unknown[]>(await waits).toEqual(Array(2).fill({ status: 'rejected', reason }))
    }),
    50,
  ))

test('bytes written in parts, or read into place, become the same full records', () =>
  holds(
    fc.property(fc.array(fc.oneof(fc.nat(3), fc.nat(300 * KiB)), { maxLength: 3 }), (lengths) => {
      const parts = lengths.map((length, index) => SOURCE.subarray(index * 4, index * 4 + length))
      const whole = Buffer.concat(parts)
      const recordsOf = (write: (stream: Stream) => void) => {
        const [stream, records] = [new Stream(), []]
        stream.attach({ send: (frame) => records.push([offsetOf(frame), Buffer.from(payloadOf(frame))]) }, 1)
        write(stream)
        return records
      }
      const written = recordsOf((stream) => stream.write(Kind.bytes, ...parts))
      expect(Buffer.concat(written.map(([, payload]) => payload)).equals(whole)).toBe(true)
      expect(written).toHaveLength(Math.ceil(whole.length / limits.recordPayload))
      const readInto = (stream: Stream) => {
        for (let at = 0, length = 1; length > 0; at += length)
          length = stream.writeFrom(Kind.bytes, Infinity, (into) => whole.copy(into, 0, at))
      }
      expect(recordsOf(readInto)).toEqual(written)
    }),
    100,
  ))

test.each([
  ['skips a record', encodeFrame(FrameType.data, 1, { offset: 1 })],
  ['sends a record of an unknown kind', encodeFrame(FrameType.data, 1, { tag: 6 })],
  ['acknowledges what was never sent', encodeFrame(FrameType.ack, 1, { offset: 1 })],
])('an end that %s is caught', (_, frame) => {
  expect(() => new Stream().receive(frame)).toThrow(expect.objectContaining({ code: 'protocol' }))
})

test('an end that sends beyond its credit is caught, however small its records', () =>
  holds(
    fc.property(fc.oneof(fc.nat(10), fc.nat(limits.recordPayload)), (size) => {
      const stream = new Stream()
      let offset = 0
      expect(() => {
        while (offset < 2 * BOUND) {
          const frame = encodeFrame(FrameType.data, 1, { offset, payload: SOURCE.subarray(0, size) })
          stream.receive(frame)
          offset = endOf(frame)
        }
      }).toThrow('beyond its credit')
      expect(offset).toBeLessThan(BOUND)
    }),
    30,
  ))
