import type { Clock } from '../common/clock.ts'
import { toBerthError } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import type { Meter } from '../common/meter.ts'
import type { SandboxId } from '../identity/execution.ts'
import type { Verdict } from '../identity/verdict.ts'
import { workerCalls } from '../wire/cluster-calls.ts'
import { type Frame, FrameType, typeOf } from '../wire/frame.ts'
import { refusalIn } from '../wire/refusal.ts'
import type { Dispatch } from '../wire/rpc.ts'
import { requestIdOfCall } from '../wire/tracing.ts'

/** What is known of a stream. One that is turned away at its open has no sandbox that could be believed. */
export interface StreamNote {
  requestId: string | undefined
  sandbox?: SandboxId
  generation?: number
}

/** Logs and counts what passes through the node API. */
export class Observer {
  constructor(private readonly deps: { clock: Clock; log: Log; meter?: Meter }) {}

  /** The last frame of a stream that was admitted: a fence and the gateway give verdicts too. */
  ended(note: StreamNote, frame: Frame): void {
    if (typeOf(frame) === FrameType.detach) this.decided(note, 'suspended')
    if (typeOf(frame) === FrameType.refuse) this.decided(note, refusalIn(frame))
  }

  decided(note: StreamNote, outcome: Verdict | 'suspended'): void {
    const { log, meter } = this.deps
    if (outcome === 'suspended') {
      meter?.count('suspensions_total', {})
      log.debug(note, 'stream suspended')
      return
    }
    const { verdict } = outcome
    meter?.count('verdicts_total', { verdict, reason: verdict === 'Accept' ? 'none' : outcome.reason })
    // Nothing that a caller sends can earn a `Deny`: it means a fault or an intruder.
    log[verdict === 'Deny' ? 'warn' : 'debug']({ ...note, ...outcome }, 'verdict')
  }

  /** Of a call's request only the sandbox and generation are logged: the rest holds variables and credentials. */
  calls(dispatch: Dispatch): Dispatch {
    const { clock, log, meter } = this.deps
    return async (call, request) => {
      const started = clock.uptime()
      let outcome = 'ok'
      try {
        return await dispatch(call, request)
      } catch (error) {
        outcome = toBerthError(error).code
        throw error
      } finally {
        if (Object.hasOwn(workerCalls, call)) {
          const ms = clock.uptime() - started
          const { sandbox, generation } = Object(Object(request).identity ?? request)
          meter?.time('worker_call_seconds', { call, outcome: outcome === 'ok' ? 'ok' : 'failed' }, ms)
          const requestId = requestIdOfCall(request)
          if (sandbox) log.debug({ requestId, call, sandbox, generation, outcome, ms: Math.round(ms) }, 'call')
        }
      }
    }
  }
}
