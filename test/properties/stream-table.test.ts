import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { limits } from '../../src/common/limits.ts'
import { type Handlers, StreamTable } from '../../src/guest/stream-table.ts'
import { StreamNumbers } from '../../src/routing/stream-numbers.ts'
import { channelOf, encodeFrame, type Frame, FrameType, jsonOf, typeOf } from '../../src/wire/frame.ts'
import { operations, type StreamName } from '../../src/wire/operations.ts'
import type { Stream } from '../../src/wire/stream.ts'
import { ManualClock } from '../support/manual-clock.ts'
import { holds } from '../support/property.ts'

interface Sent {
  id: number
  name: StreamName
}

/** An agent's table, and edges whose every open can be delivered at any later time, any number of times. */
class World {
  readonly sent: Sent[] = []
  readonly ran: { id: number; history: string; stream: Stream }[] = []
  readonly clock = new ManualClock()
  readonly table: StreamTable
  readonly edges = ['a', 'b'].map((name) => ({ name, boot: 1, numbers: new StreamNumbers() }))
  history = 'h'
  channels = 0
  #answers: Frame[] = []

  constructor() {
    const startProcess = ({ id }: { id: number }, stream: Stream) => {
      this.ran.push({ id, history: this.history, stream })
      return id % 2 ? new Promise(() => {}) : id
    }
    const sink = { send: (frame: Frame) => this.#answers.push(Buffer.from(frame)) }
    this.table = new StreamTable(sink, this.clock, { startProcess } as unknown as Handlers)
    this.table.assume(this.history, true)
  }

  edge(index: number) {
    return this.edges[index % this.edges.length] as World['edges'][number]
  }

  pick(index: number): Sent | undefined {
    return this.sent[index % this.sent.length]
  }

  begin(edgeIndex: number): Sent {
    const { numbers, ...edge } = this.edge(edgeIndex)
    const name = { edge, number: numbers.take(''), attempt: 1, floor: numbers.floor(''), history: this.history }
    return this.sent[this.sent.push({ id: this.sent.length, name }) - 1] as Sent
  }

  /** The same operation, for a new path. */
  retry({ id, name }: Sent): Sent {
    const attempt = Math.max(...this.sent.map((other) => (other.id === id ? other.name.attempt : 0))) + 1
    const floor = this.numbersOf(name)?.floor('') ?? name.floor
    return this.sent[this.sent.push({ id, name: { ...name, attempt, floor } }) - 1] as Sent
  }

  numbersOf({ edge }: StreamName): StreamNumbers | undefined {
    return this.edges.find(({ name, boot }) => name === edge.name && boot === edge.boot)?.numbers
  }

  /** Every open gets an answer at once: the stream, or else that its outcome is unknown. */
  deliver({ id, name }: Sent): 'attached' | 'unknown' {
    const payload = JSON.stringify({ name, args: { id } })
    this.#answers = []
    this.table.receive(encodeFrame(FrameType.open, ++this.channels, { tag: operations.startProcess.code, payload }))
    const answer = this.#answers.find((frame) => channelOf(frame) === this.channels)
    if (!answer) throw new Error('the open got no answer')
    if (typeOf(answer) !== FrameType.close) return 'attached'
    expect(jsonOf(answer)).toMatchObject({ code: 'outcome_unknown' })
    return 'unknown'
  }

  runsOf(id: number) {
    return this.ran.filter((run) => run.id === id)
  }
}

type Action = (world: World, index: number) => unknown
const onSent =
  (act: (world: World, sent: Sent) => unknown): Action =>
  (world, index) => {
    const sent = world.pick(index)
    if (sent) act(world, sent)
  }
const onChannel =
  (type: FrameType): Action =>
  (world, index) =>
    world.table.receive(encodeFrame(type, world.channels - (index % 4 < world.channels ? index % 4 : 0)))

/** What the network can do to a live edge's streams, none of which may lose one. */
const mishaps = {
  begin: (world, index) => world.begin(index),
  deliver: onSent((world, sent) => world.deliver(sent)),
  deliverNewest: (world) => world.sent.length > 0 && world.deliver(world.sent.at(-1) as Sent),
  retry: onSent((world, sent) => world.retry(sent)),
  confirm: onSent(
    (world, { id, name }) => world.runsOf(id).length > 0 && world.numbersOf(name)?.settle('', name.number),
  ),
  detach: onChannel(FrameType.detach),
  move: (world) => [world.table.detachAll(), world.table.assume(world.history, true)],
} satisfies Record<string, Action>

/** What makes the agent forget streams. */
const endings = {
  close: onChannel(FrameType.close),
  giveUp: onSent((world, { name }) => world.numbersOf(name)?.settle('', name.number)),
  stall: (world) => world.clock.advance(limits.stall),
  pause: (world) => world.table.assume(world.history, false),
  newHistory: (world) => {
    world.history += "'"
    world.table.assume(world.history, true)
  },
  restartEdge: (world, index) =>
    Object.assign(world.edge(index), { boot: world.edge(index).boot + 1, numbers: new StreamNumbers() }),
} satisfies Record<string, Action>

const actions: Record<string, Action> = { ...mishaps, ...endings }
const schedules = (names: string[]) =>
  fc.array(fc.tuple(fc.constantFrom(...names), fc.nat(1000)), { maxLength: 120, size: 'max' })

function played(schedule: [string, number][]): World {
  const world = new World()
  for (const [name, index] of schedule) actions[name]?.(world, index)
  return world
}

const weighted = [...Array(3).fill(Object.keys(mishaps)).flat(), ...Object.keys(endings)]

test('no operation runs twice, or in another history, however late and often its opens arrive', () =>
  holds(
    fc.property(schedules(weighted), (schedule) => {
      const world = played(schedule)
      for (const sent of [...world.sent]) for (const late of [sent, world.retry(sent)]) world.deliver(late)
      for (const { id, name } of world.sent) {
        expect<string[][]>([[], [name.history]]).toContainEqual(world.runsOf(id).map(({ history }) => history))
      }
      const fresh = world.begin(0)
      expect([world.deliver(fresh), world.runsOf(fresh.id).length]).toEqual(['attached', 1])
    }),
  ))

test('while its caller waits, the newest open of an operation always attaches, and it runs exactly once', () =>
  holds(
    fc.property(schedules(Object.keys(mishaps)), (schedule) => {
      const world = played(schedule)
      for (const sent of [...world.sent]) {
        expect(world.deliver(world.retry(sent))).toBe('attached')
        expect(world.deliver(sent)).toBe('unknown')
        expect(world.runsOf(sent.id).map(({ stream }) => stream.isAborted)).toEqual([false])
      }
    }),
  ))

test('every stream is released once its caller has been gone for the stall limit', () =>
  holds(
    fc.property(schedules(weighted), (schedule) => {
      const world = played(schedule)
      world.table.detachAll()
      world.clock.advance(limits.stall)
      expect(world.ran.filter(({ stream }) => !stream.isAborted)).toEqual([])
    }),
  ))
