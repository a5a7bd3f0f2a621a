import type { Cancel, Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import { channelOf, encodeFrame, type Frame, FrameType, jsonOf, offsetOf, tagOf, typeOf } from '../wire/frame.ts'
import type { FrameSink } from '../wire/link.ts'
import {
  type Arguments,
  type Opening,
  type OperationName,
  operationByCode,
  type StreamName,
} from '../wire/operations.ts'
import { Stream } from '../wire/stream.ts'
import { toGuestError } from './errors.ts'

/** What a handler returns or resolves to ends its stream; what it throws fails it. */
export type Handlers = { [Name in OperationName]: (args: Arguments[Name], stream: Stream) => unknown }

interface Entry {
  stream: Stream
  /** Absent for the manager's streams, which end with their channel. */
  owner?: { edge: EdgeStreams; number: number; attempt: number }
  channel?: number
  cancelRelease?: Cancel
}

interface EdgeStreams {
  boot: number
  floor: number
  live: Map<number, Entry>
  /** Streams at or above the floor that have run and gone. */
  finished: Set<number>
}

const released = new BerthError('outcome_unknown', 'the caller has gone')

/** Runs each operation once. It lives in guest memory, so a snapshot carries it and a repeated open attaches. */
export class StreamTable {
  #history: string | undefined
  readonly #edges = new Map<string, EdgeStreams>()
  readonly #channels = new Map<number, Entry>()

  constructor(
    private readonly sink: FrameSink,
    private readonly clock: Pick<Clock, 'after'>,
    private readonly handlers: Handlers,
  ) {}

  /** Streams inherited from another history, or from before a pause, have no caller any more. */
  assume(history: string, keepStreams: boolean): void {
    if (history !== this.#history || !keepStreams) for (const edge of this.#edges.values()) this.#releaseAll(edge)
    this.#history = history
  }

  receive(frame: Frame): void {
    const type = typeOf(frame)
    const entry = this.#channels.get(channelOf(frame))
    try {
      if (type === FrameType.open) this.#open(frame)
      else if (!entry) return
      else if (type === FrameType.close) this.#release(entry)
      else if (type === FrameType.detach) this.#detach(entry)
      else entry.stream.receive(frame)
    } catch (error) {
      if (entry) this.#release(entry)
      this.#abort(channelOf(frame), error)
    }
  }

  detachAll(): void {
    for (const entry of this.#channels.values()) this.#detach(entry)
  }

  #open(frame: Frame): void {
    const { name, args } = jsonOf(frame) as Opening
    const known = name && this.find(name)
    const entry = known ?? this.#create(name)
    if (name && entry.owner) entry.owner.attempt = name.attempt
    this.#unbind(entry)
    entry.channel = channelOf(frame)
    this.#channels.set(entry.channel, entry)
    entry.stream.acknowledged(offsetOf(frame))
    entry.stream.attach(this.sink, entry.channel)
    // Any frame tells the edge that the open arrived, which lets it raise its floor.
    if (known || !this.#run(tagOf(frame), args, entry)) entry.stream.grant()
  }

  /** The live stream of this name, or undefined if it is new. Throws if it may have run before. */
  protected find(name: StreamName): Entry | undefined {
    if (name.history !== this.#history) throw unknown('it was sent to another history of this sandbox')
    const edge = this.#edgeOf(name)
    const entry = edge.live.get(name.number)
    if (entry?.owner && name.attempt <= entry.owner.attempt) throw unknown('a later attempt has taken it over')
    if (!entry && (name.number < edge.floor || edge.finished.has(name.number))) throw unknown('it has been released')
    return entry
  }

  #edgeOf({ edge: { name, boot }, floor }: StreamName): EdgeStreams {
    let edge = this.#edges.get(name)
    if (edge && boot < edge.boot) throw unknown('its edge has restarted')
    if (edge?.boot !== boot) {
      if (edge) this.#releaseAll(edge)
      edge = { boot, floor, live: new Map(), finished: new Set() }
      this.#edges.set(name, edge)
    }
    if (floor > edge.floor) {
      edge.floor = floor
      for (const number of edge.finished) if (number < floor) edge.finished.delete(number)
    }
    return edge
  }

  #create(name: StreamName | undefined): Entry {
    const entry: Entry = { stream: new Stream() }
    if (name) {
      entry.owner = { edge: this.#edgeOf(name), number: name.number, attempt: name.attempt }
      entry.owner.edge.live.set(name.number, entry)
    }
    return entry
  }

  /** Returns whether the operation has already answered. */
  #run(code: number, args: unknown, entry: Entry): boolean {
    const { stream } = entry
    // A handler that has aborted its stream is dropping what it had queued, so its failure cannot follow that.
    const fail = (error: unknown) => (stream.isAborted ? this.#cut(entry, error) : stream.fail(toGuestError(error)))
    try {
      const name = operationByCode.get(code)?.name
      if (!name) throw new BerthError('unimplemented', "this sandbox's agent is too old for that operation")
      const result = this.handlers[name](args as never, stream)
      if (result instanceof Promise) result.then((value) => stream.end(value)).catch(fail)
      else stream.end(result)
    } catch (error) {
      fail(error)
    }
    return stream.hasSent
  }

  #unbind(entry: Entry): void {
    entry.cancelRelease?.()
    if (entry.channel === undefined) return
    this.#channels.delete(entry.channel)
    entry.channel = undefined
    entry.stream.detach()
  }

  #detach(entry: Entry): void {
    this.#unbind(entry)
    if (entry.owner) entry.cancelRelease = this.clock.after(limits.stall, () => this.#release(entry))
    else this.#release(entry)
  }

  #release(entry: Entry): void {
    entry.stream.abort(released)
    this.#unbind(entry)
    if (!entry.owner) return
    const { edge, number } = entry.owner
    if (edge.live.delete(number) && number >= edge.floor) edge.finished.add(number)
  }

  #releaseAll(edge: EdgeStreams): void {
    for (const entry of edge.live.values()) this.#cut(entry, released)
  }

  #cut(entry: Entry, reason: unknown): void {
    if (entry.channel !== undefined) this.#abort(entry.channel, reason)
    this.#release(entry)
  }

  #abort(channel: number, error: unknown): void {
    this.sink.send(encodeFrame(FrameType.close, channel, { payload: JSON.stringify(toGuestError(error)) }))
  }
}

const unknown = (why: string) => new BerthError('outcome_unknown', `the operation's outcome is unknown: ${why}`)
