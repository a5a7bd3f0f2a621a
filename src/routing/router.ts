import { type Cancel, type Clock, every } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { KiB, limits } from '../common/limits.ts'
import type { Authorization, Caller } from '../control/authority.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import type { EdgeIdentity } from '../identity/execution.ts'
import { type DialWorker, LinkPool } from '../wire/link-pool.ts'
import { type Arguments, type CallerOperation, scopeOf } from '../wire/operations.ts'
import { Operation, type Routing } from './operation.ts'
import { AUTHORIZATION_REUSE, RouteCache } from './route-cache.ts'
import { RoutingEvents, type Telemetry } from './routing-events.ts'
import { StreamNumbers } from './stream-numbers.ts'
import { WorkerChannels } from './worker-channels.ts'

interface Control {
  authority: Pick<ControlPlane['authority'], 'authorize' | 'select'>
  ledger: Pick<ControlPlane['ledger'], 'watch'>
  timeline: Pick<ControlPlane['timeline'], 'note'>
}

/** How a caller reaches an execution. */
export class Router {
  readonly #routing: Routing
  readonly stop: Cancel

  constructor(
    private readonly control: Control,
    { edge, dialWorker, clock, log, meter }: { edge: EdgeIdentity; dialWorker: DialWorker; clock: Clock } & Telemetry,
  ) {
    const cache = new RouteCache(control.authority, clock)
    const live = new Set<Operation>()
    this.#routing = {
      edge,
      clock,
      cache,
      live,
      links: new LinkPool(dialWorker, (link) => new WorkerChannels(link)),
      numbers: new StreamNumbers(),
      watch: (sandbox, changed) => control.ledger.watch(sandbox, changed),
      events: new RoutingEvents(control.timeline, { log, meter }),
    }
    meter?.gauge('open_operations', async () => [[{}, live.size]])
    this.stop = every(clock, AUTHORIZATION_REUSE / 4, async () => {
      cache.prune()
      for (const operation of [...live]) await operation.renew()
    })
  }

  get isIdle(): boolean {
    return this.#routing.live.size === 0
  }

  /** Checks a caller ahead of its operation, so that a stranger's request is refused before its body is read. */
  async screen<Name extends CallerOperation>(
    caller: Caller,
    name: Name,
    args?: Arguments[Name],
  ): Promise<Authorization> {
    const scope = scopeOf(name, args)
    return this.#routing.cache.peek(caller, scope)?.authorization ?? this.control.authority.authorize(caller, scope)
  }

  open<Name extends CallerOperation>(caller: Caller, name: Name, args: Arguments[Name]): Operation {
    const argsJson = JSON.stringify(args)
    if (Buffer.byteLength(argsJson) > limits.operationArguments) {
      throw new BerthError(
        'too_large',
        `the request's arguments are over ${limits.operationArguments / KiB} KiB; upload a file instead`,
      )
    }
    return new Operation(this.#routing, caller, name, scopeOf(name, args), argsJson)
  }
}
