import { backoff, type Clock, sleep } from '../common/clock.ts'
import { BerthError, hasCode, messageOf, Outage, reviveGuestError, toBerthError } from '../common/errors.ts'
import { limits, SECOND } from '../common/limits.ts'
import { forRequest } from '../common/request-id.ts'
import type { Caller } from '../control/authority.ts'
import type { EdgeIdentity, ExecutionIdentity, SandboxId } from '../identity/execution.ts'
import type { Scope } from '../identity/scope.ts'
import { isSameExecution, type Refusal } from '../identity/verdict.ts'
import { countGarbage } from '../wire/buffers.ts'
import { encodeFrame, type Frame, FrameType, jsonOf, NOT_FORWARDED, tagOf, typeOf } from '../wire/frame.ts'
import type { LinkPool } from '../wire/link-pool.ts'
import { type CallerOperation, operations, type StreamName } from '../wire/operations.ts'
import { refusalIn } from '../wire/refusal.ts'
import { type Kind, Stream } from '../wire/stream.ts'
import { requestIdField } from '../wire/tracing.ts'
import type { RouteCache, Selection } from './route-cache.ts'
import type { RoutingEvents } from './routing-events.ts'
import type { StreamNumbers } from './stream-numbers.ts'
import type { WorkerChannels } from './worker-channels.ts'

/** A change made by another control process is noticed at least this often. */
const LOOK_AGAIN = SECOND

/** What an edge's operations share. */
export interface Routing {
  edge: EdgeIdentity
  cache: RouteCache
  links: LinkPool<WorkerChannels>
  numbers: StreamNumbers
  live: Set<Operation>
  clock: Clock
  /** Calls back when the sandbox changes state. Returns how to stop. */
  watch(sandbox: SandboxId, changed: () => void): () => void
  events: RoutingEvents
}

const closedByCaller = new BerthError('unavailable', 'the operation was closed')

/**
 * A caller's stream to a sandbox. It finds the execution, and finds the next when that one refuses it or its path
 * fails, so that its user sees only a stall. The user must `close` it.
 */
export class Operation extends Stream {
  readonly #definition: (typeof operations)[CallerOperation]
  #number: number
  #attempt = 0
  #selection: Selection | undefined
  #path: { worker: WorkerChannels; channel: number } | undefined
  #refusedBy: ExecutionIdentity | undefined
  #refusedAt = 0
  /** The history that an open may have reached, and how many opens may have. */
  #history: string | undefined
  #maybeDelivered = 0
  #confirmed = false
  #failures = 0
  #outage: unknown
  #deadline: number | undefined

  constructor(
    private readonly routing: Routing,
    private readonly caller: Caller,
    name: CallerOperation,
    private readonly scope: Scope,
    private readonly argsJson: string,
  ) {
    super()
    this.#definition = operations[name]
    this.#number = routing.numbers.take(caller.sandbox)
    routing.live.add(this)
    const selection = routing.cache.peek(caller, this.scope)
    routing.events.started(Boolean(selection))
    const worker = selection && routing.links.peek(selection.route.worker)
    if (worker) this.#open(selection, worker)
    else void this.#seek()
  }

  /** Whether it is waiting for an execution, as it does through a move or until a pause ends it. */
  get isStalled(): boolean {
    return !this.#path
  }

  /** What a caller writes came from its client, and is spent once it has been copied. */
  override write(kind: Kind, ...parts: Uint8Array[]): void {
    super.write(kind, ...parts)
    for (const { length } of parts) countGarbage(length)
  }

  /** Lets the agent release the stream. Work that it started, such as a command, goes on. */
  close(reason: Error = closedByCaller): void {
    if (!this.routing.live.delete(this)) return
    this.#path?.worker.link.sendLater(encodeFrame(FrameType.close, this.#path.channel))
    this.abort(reason)
    this.#leavePath()
    this.routing.numbers.settle(this.caller.sandbox, this.#number)
  }

  /** Authorizes the caller again if that is due, and gives the worker the new capability in band. */
  async renew(): Promise<void> {
    const { cache } = this.routing
    const [path, current] = [this.#path, this.#selection]
    if (!path || !current || cache.isFresh(current)) return
    try {
      const { caller, scope } = this
      const selection = await cache.resolve({ caller, scope, previous: current, mayWake: false })
      if (!selection || this.#path !== path) return
      if (isSameExecution(selection.route.execution, current.route.execution)) this.#selection = selection
      // If the execution differs, the worker's verdict on this is what moves the stream.
      path.worker.link.send(encodeFrame(FrameType.renew, path.channel, { capability: selection.route.capability }))
    } catch (error) {
      // After any other failure the capability may lapse, which only suspends the stream.
      if (hasCode(error, 'unauthenticated', 'permission_denied', 'sandbox_gone')) this.close(error as Error)
    }
  }

  onFrame(frame: Frame): void {
    try {
      const type = typeOf(frame)
      if (type === FrameType.data || type === FrameType.ack) {
        if (!this.#confirmed) this.#confirm()
        this.receive(frame)
        return
      }
      if (type === FrameType.close) throw reviveGuestError(jsonOf(frame))
      this.#leavePath()
      if (tagOf(frame) === NOT_FORWARDED) this.#maybeDelivered--
      if (type === FrameType.refuse) this.#refused(refusalIn(frame))
      else this.#failures++
      void this.#seek()
    } catch (error) {
      this.close(toBerthError(error))
    }
  }

  #confirm(): void {
    this.#confirmed = true
    this.#failures = 0
    this.#deadline = this.#outage = undefined
    this.routing.numbers.settle(this.caller.sandbox, this.#number)
  }

  #refused(refusal: Refusal): void {
    const { execution } = (this.#selection as Selection).route
    this.routing.events.refused(this.caller, execution, refusal)
    this.#refusedAt = this.routing.clock.uptime()
    this.#refusedBy = execution
    if (refusal.verdict === 'RefreshRoute') return
    this.routing.cache.evict(this.caller, this.scope, this.#selection)
    throw new BerthError('denied', `worker ${execution.placement.worker} denied the request: ${refusal.reason}`)
  }

  /** Waits for an execution that has not refused this operation, and a link to its worker. */
  async #seek(): Promise<void> {
    const { clock, cache } = this.routing
    this.#deadline ??= clock.uptime() + limits.stall
    try {
      while (!this.isAborted) {
        if (clock.uptime() > this.#deadline) throw this.#gaveUp()
        if (this.#failures > 0) await sleep(clock, backoff(this.#failures - 1))
        const selection = await forRequest(this.caller.requestId, () => this.#select())
        if (!selection || this.isAborted) continue
        const worker = await this.routing.links.get(selection.route.worker).catch(() => undefined)
        if (this.isAborted) return
        if (worker && !worker.isClosed) return this.#open(selection, worker)
        this.#selection = selection
        this.#failures++
      }
    } catch (error) {
      cache.evict(this.caller, this.scope, this.#selection)
      this.close(toBerthError(error))
    }
  }

  /** If there is nothing to select, returns undefined once that may have changed. */
  async #select(): Promise<Selection | undefined> {
    const { cache, clock, watch } = this.routing
    const changed = Promise.withResolvers<void>()
    const stops = [watch(this.caller.sandbox as SandboxId, changed.resolve), clock.after(LOOK_AGAIN, changed.resolve)]
    try {
      const selection = await cache.resolve({
        caller: this.caller,
        scope: this.scope,
        previous: this.#selection,
        refused: this.#refusedBy,
        // A stream that a pause cut off must not undo that pause.
        mayWake: this.#maybeDelivered === 0,
      })
      if (!selection) await changed.promise
      return selection
    } catch (error) {
      // Only Berth's own errors are answers. An outage, as of the database, is waited out.
      if (error instanceof BerthError && !(error instanceof Outage)) throw error
      this.#outage = error
      this.#failures++
      return undefined
    } finally {
      for (const stop of stops) stop()
    }
  }

  #open(selection: Selection, worker: WorkerChannels): void {
    const { edge, numbers, events, clock } = this.routing
    const { execution, history, capability } = selection.route
    if (this.#maybeDelivered > 0 && history !== this.#history) this.#startOver()
    if (this.#refusedBy) events.repaired(this.caller, this.#refusedBy, execution, clock.uptime() - this.#refusedAt)
    this.#refusedBy = undefined
    this.#selection = selection
    this.#history = history
    this.#maybeDelivered++
    this.#confirmed = false
    const floor = numbers.floor(this.caller.sandbox)
    const name: StreamName = { edge, number: this.#number, attempt: ++this.#attempt, floor, history }
    const payload = `{${requestIdField(this.caller.requestId)}"name":${JSON.stringify(name)},"args":${this.argsJson}}`
    const channel = worker.users.add(this)
    this.#path = { worker, channel }
    const fields = { tag: this.#definition.code, offset: this.consumed, payload, capability }
    worker.link.send(encodeFrame(FrameType.open, channel, fields))
    this.attach(worker.link, channel)
  }

  /** The memory that knew of this operation is gone. */
  #startOver(): void {
    if (this.#definition.replay !== 'restart' || !this.isSilent) {
      throw new BerthError(
        'outcome_unknown',
        "the operation's outcome is unknown: the sandbox was rolled back or rebooted",
      )
    }
    this.routing.numbers.settle(this.caller.sandbox, this.#number)
    this.#number = this.routing.numbers.take(this.caller.sandbox)
    this.#maybeDelivered = 0
  }

  #leavePath(): void {
    this.#path?.worker.users.delete(this.#path.channel)
    this.#path = undefined
    this.detach()
  }

  #gaveUp(): BerthError {
    const cause = this.#outage ? ` (${messageOf(this.#outage)})` : ''
    const what = `sandbox ${this.caller.sandbox} could not be reached for ${limits.stall / SECOND} s${cause}`
    return this.#maybeDelivered > 0
      ? new BerthError('outcome_unknown', `the operation's outcome is unknown: ${what}`)
      : new BerthError('unavailable', what)
  }
}
