import type { Frame } from '../../src/wire/frame.ts'
import type { Link } from '../../src/wire/link.ts'
import type { Process } from './world.ts'

/** One process's end of a wire. */
export class End implements Link {
  readonly backlog = 0
  onFrame: (frame: Frame) => void = () => {}
  onClose: (reason: Error) => void = () => {}
  /** Sees each frame as it is sent. */
  tap: ((frame: Frame) => void) | undefined
  isClosed = false
  peer: End = this
  /** On the way to this end. An error stands for the peer's close. */
  #arriving: (Frame | Error)[] = []
  #lastArrival = 0

  constructor(
    readonly owner: Process,
    private readonly wire: Wire,
  ) {
    owner.onExit.add(this.#exit)
  }

  send(frame: Frame): void {
    if (this.isClosed) return
    this.tap?.(frame)
    this.peer.#carry(Buffer.from(frame))
  }

  sendLater(frame: Frame): void {
    this.send(frame)
  }

  close(reason: Error): void {
    if (this.isClosed) return
    this.#exit()
    this.onClose(reason)
  }

  /** The connection is reset: all that was on the way here is lost. */
  reset(): void {
    this.#arriving = []
    this.#carry(connectionLost)
  }

  /** What was sent before a close may still arrive, however late, or be cut short at any frame. */
  readonly #exit = () => {
    const { random } = this.owner.world
    const { peer } = this
    this.isClosed = true
    this.owner.onExit.delete(this.#exit)
    if (random.chance(0.3)) peer.#arriving.splice(random.between(0, peer.#arriving.length))
    peer.#carry(connectionLost)
  }

  #carry(item: Frame | Error): void {
    if (this.isClosed) return
    const { world } = this.owner
    this.#arriving.push(item)
    this.#lastArrival = Math.max(
      this.#lastArrival,
      world.now + world.random.span(this.wire.latency / 30, this.wire.latency),
    )
    this.owner.after((this.#lastArrival - world.now) * this.owner.drift.rate, this.#deliver)
  }

  readonly #deliver = () => {
    const stall = this.wire.stalledUntil - this.owner.world.now
    if (stall > 0) return void this.owner.after(stall + 1, this.#deliver)
    const item = this.#arriving.shift()
    if (!item || this.isClosed) return
    if (item instanceof Error) return this.close(item)
    try {
      this.onFrame(item)
    } catch (error) {
      // Every process here is honest, so none should have cause to hang up on another.
      this.owner.world.check(false, 'no peer breaks the protocol', `${this.owner.name}: ${(error as Error).stack}`)
    }
  }
}

const connectionLost = new Error('the connection was closed')

/** A connection. It keeps its own frames in order, and has no order with any other. */
export class Wire {
  readonly near: End
  readonly far: End
  stalledUntil = 0

  constructor(
    dialler: Process,
    listener: Process,
    readonly latency: number,
  ) {
    this.near = new End(dialler, this)
    this.far = new End(listener, this)
    this.near.peer = this.far
    this.far.peer = this.near
  }

  cut(): void {
    this.near.reset()
    this.far.reset()
  }
}
