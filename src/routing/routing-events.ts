import type { Log } from '../common/log.ts'
import type { Meter } from '../common/meter.ts'
import type { Caller } from '../control/authority.ts'
import type { Timeline } from '../control/timeline.ts'
import type { ExecutionIdentity } from '../identity/execution.ts'
import type { Refusal } from '../identity/verdict.ts'

export interface Telemetry {
  log?: Log
  meter?: Meter
}

const briefly = ({ generation, activation, placement }: ExecutionIdentity) => ({
  generation,
  activation,
  worker: placement.worker,
})

/** Tells the sandbox's timeline, the log and the metrics what becomes of operations. */
export class RoutingEvents {
  constructor(
    private readonly timeline: Pick<Timeline, 'note'>,
    private readonly telemetry: Telemetry,
  ) {}

  started(isCached: boolean): void {
    this.telemetry.meter?.count('route_lookups_total', { cache: isCached ? 'hit' : 'miss' })
  }

  refused({ requestId }: Caller, by: ExecutionIdentity, refusal: Refusal): void {
    const [{ log, meter }, { sandbox }] = [this.telemetry, by]
    const detail = { ...refusal, ...briefly(by) }
    this.timeline.note(sandbox, 'refusal', detail)
    meter?.count('refusals_total', refusal)
    log?.[refusal.verdict === 'Deny' ? 'warn' : 'debug']({ requestId, sandbox, ...detail }, 'refusal')
  }

  repaired({ requestId }: Caller, from: ExecutionIdentity, to: ExecutionIdentity, ms: number): void {
    const [{ log, meter }, { sandbox }] = [this.telemetry, to]
    const detail = { from: briefly(from), to: briefly(to) }
    this.timeline.note(sandbox, 'repair', detail)
    meter?.count('repairs_total', {})
    meter?.time('repair_seconds', {}, ms)
    log?.debug({ requestId, sandbox, ...detail, ms: Math.round(ms) }, 'repair')
  }
}
