import type { Cancel, Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { limits, MiB } from '../common/limits.ts'
import { deny, type Verdict } from '../identity/verdict.ts'
import {
  channelOf,
  encodeFrame,
  type Frame,
  FrameType,
  NOT_FORWARDED,
  offsetOf,
  tagOf,
  typeOf,
  withoutCapability,
} from '../wire/frame.ts'
import type { FrameSink, Link } from '../wire/link.ts'
import { operationByCode, operations } from '../wire/operations.ts'
import { ACKNOWLEDGE_EVERY, endOf } from '../wire/stream.ts'
import { Idleness } from './idleness.ts'

/** Where a stream stands, in offsets, which is all that is needed to hold a hostile agent to its credit. */
interface Positions {
  /** From the guest: where its next record must start, and what the caller has acknowledged. */
  next: number
  granted: number
  /** What the guest has acknowledged. */
  acknowledged: number
}

/** What an honest agent can still have on the way for a stream that has just closed. */
const STRAGGLERS = 2 * MiB

/** Passes frames between the manager and a hostile guest, for as long as the lease lasts and no fence stands. */
export class Relay {
  /** Whether nothing outside this relay needs the guest to run. */
  mayDoze = () => true
  readonly #idleness = new Idleness()
  #manager: FrameSink | undefined
  readonly #streams = new Map<number, Positions>()
  readonly #ports = new Set<number>()
  #stragglers = 0
  #open = false
  #fenced = true
  #leaseEnds = 0
  #lapsed = false
  #frozen = false
  #cancelLapse: Cancel | undefined

  constructor(
    private readonly guest: Pick<Link, 'send' | 'backlog'>,
    private readonly clock: Clock,
    private readonly setFrozen: (frozen: boolean) => void,
    private readonly checkPort: (open: Frame) => Verdict = () => deny('port'),
  ) {}

  /** Whether anything may leave the guest at this instant. */
  get isLive(): boolean {
    return !this.#fenced && this.clock.uptime() < this.#leaseEnds
  }

  /** Losing the manager closes the relay to callers, and leaves the lease running. */
  connect(manager: FrameSink | undefined): void {
    this.#detachAll()
    this.#manager = manager
    this.#open = false
    this.#idleness.restart()
    this.review()
  }

  /** A fenced guest is cut off already, and must run to be saved, so the lease does not freeze it. */
  fence(): void {
    this.#detachAll()
    this.#open = false
    this.#fenced = true
    this.#lapsed = this.#frozen = false
    this.setFrozen(false)
  }

  open(): void {
    this.#open = true
    this.#fenced = false
    this.review()
  }

  lease(until: number): void {
    this.#leaseEnds = Math.max(this.#leaseEnds, until)
    this.#cancelLapse?.()
    const check = () => {
      this.review()
      const left = this.#leaseEnds - this.clock.uptime()
      // A timer does not count suspend, so it is never trusted for long.
      if (left > 0) this.#cancelLapse = this.clock.after(Math.min(left + 1, 5000), check)
    }
    check()
  }

  /** Nothing passes until a manager has verified the transport and been connected. */
  fromManager(frame: Frame): void {
    if (!this.#manager) return
    this.review()
    const type = typeOf(frame)
    const channel = channelOf(frame)
    const stream = this.#streams.get(channel)
    if (type === FrameType.open) this.#admit(frame)
    else if (!stream) return
    else if (type === FrameType.data || type === FrameType.ack) {
      if (type === FrameType.ack) stream.granted = Math.max(stream.granted, offsetOf(frame))
      this.guest.send(frame)
    } else {
      // Never as it came: a stray `sync` would void every other stream of the sandbox.
      this.#forget(channel)
      this.guest.send(type === FrameType.close ? frame : encodeFrame(FrameType.detach, channel))
    }
  }

  /** Throws if the agent breaks the protocol. It can send no verdict, and no more than its callers asked for. */
  fromGuest(frame: Frame): void {
    this.review()
    const type = typeOf(frame)
    const offset = offsetOf(frame)
    const stream = this.#streams.get(channelOf(frame))
    if (type === FrameType.idle) {
      if (!this.#idleness.reported(offset)) cheated('a needless report of idleness')
      this.review()
      return
    }
    if (type !== FrameType.data && type !== FrameType.ack && type !== FrameType.close)
      cheated(`a frame of type ${type}`)
    if (!stream) {
      this.#stragglers -= frame.length
      if (this.#stragglers < 0) cheated('frames for no stream')
      return
    }
    if (type === FrameType.close) this.#forget(channelOf(frame))
    else if (type === FrameType.data) {
      if (offset !== stream.next || offset >= stream.granted + limits.streamWindow) cheated('data beyond its credit')
      stream.next = endOf(frame)
    } else {
      // The caller checks that it is no lie. Here it need only be news, so that it cannot be a flood.
      const isNews = stream.acknowledged < 0 || offset >= stream.acknowledged + ACKNOWLEDGE_EVERY
      if (!isNews) cheated('a needless acknowledgement')
      stream.acknowledged = offset
    }
    this.#manager?.send(frame)
  }

  #admit(frame: Frame): void {
    const channel = channelOf(frame)
    const isCallers = operationByCode.get(tagOf(frame))?.scope !== 'manager'
    if (this.#lapsed || (isCallers && !this.#open)) {
      this.#manager?.send(encodeFrame(FrameType.detach, channel, { tag: NOT_FORWARDED }))
      return
    }
    const isPort = tagOf(frame) === operations.joinPort.code
    const verdict = isPort ? this.checkPort(frame) : undefined
    // Visitors to a public port must leave room for the owner's own operations.
    const isFull =
      this.#streams.size >= limits.streamsPerSandbox || (isPort && this.#ports.size >= limits.portConnections)
    if (verdict && verdict.verdict !== 'Accept') {
      this.#manager?.send(
        encodeFrame(FrameType.refuse, channel, { tag: NOT_FORWARDED, payload: JSON.stringify(verdict) }),
      )
    } else if (isCallers && (isFull || this.guest.backlog > limits.guestBacklog)) {
      this.#manager?.send(encodeFrame(FrameType.close, channel, { payload: JSON.stringify(overloaded) }))
    } else {
      this.#streams.set(channel, { next: offsetOf(frame), granted: offsetOf(frame), acknowledged: -1 })
      if (isPort) this.#ports.add(channel)
      this.#idleness.opened()
      this.review()
      this.guest.send(withoutCapability(frame))
    }
  }

  /** Freezes the guest if its lease has lapsed or it is idle, and otherwise thaws it. */
  review(): void {
    const lapsed = !this.#fenced && this.clock.uptime() >= this.#leaseEnds
    const hasJustLapsed = lapsed && !this.#lapsed
    this.#lapsed = lapsed
    if (hasJustLapsed) this.#detachAll()
    const frozen = lapsed || (this.#open && this.#idleness.stands && this.#streams.size === 0 && this.mayDoze())
    if (frozen === this.#frozen) return
    this.#frozen = frozen
    this.setFrozen(frozen)
  }

  #detachAll(): void {
    for (const channel of this.#streams.keys()) {
      this.#forget(channel)
      for (const end of [this.guest, this.#manager]) end?.send(encodeFrame(FrameType.detach, channel))
    }
  }

  #forget(channel: number): void {
    this.#streams.delete(channel)
    this.#ports.delete(channel)
    this.#stragglers += STRAGGLERS
  }
}

const overloaded = new BerthError(
  'limit_reached',
  'the sandbox has too many operations and connections open, or is not keeping up with them',
)

function cheated(what: string): never {
  throw new BerthError('protocol', `the agent sent ${what}`)
}
