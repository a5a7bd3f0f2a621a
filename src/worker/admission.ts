import type { Clock } from '../common/clock.ts'
import { type Capability, checkUse } from '../identity/capability.ts'
import type { EdgeIdentity, ExecutionIdentity, SandboxId } from '../identity/execution.ts'
import type { Verifier } from '../identity/key-bundle.ts'
import { compare, deny, type Refusal, refresh } from '../identity/verdict.ts'
import { operationByCode } from '../wire/operations.ts'
import type { BridgeConnection } from './bridge-connection.ts'

declare const admitted: unique symbol

/** Proof that a request passed every check. Only `Admission` makes one, and a stream cannot open without one. */
export interface Admitted {
  readonly [admitted]: true
  capability: Capability
  bridge: BridgeConnection
}

/** What admission needs to know of the execution that this worker holds for a sandbox. */
export interface Standing {
  identity: ExecutionIdentity | undefined
  isFenced: boolean
  /** Set if its bridge or transport failed verification. */
  distrust: Refusal | undefined
  leaseEnds: number
  /** Undefined unless it is verified and open to callers. */
  openBridge: BridgeConnection | undefined
}

/** Decides from local state alone whether a request may go on to a guest. */
export class Admission {
  constructor(
    private readonly verifier: Verifier,
    private readonly clock: Clock,
    private readonly standingOf: (sandbox: SandboxId) => Standing | undefined,
    private readonly hasLease: () => boolean,
  ) {}

  /** `suspended` is no verdict: the request may be right, but nothing can be served just now. */
  admit(token: string, presenter: EdgeIdentity, operationCode: number): Admitted | Refusal | 'suspended' {
    if (!this.verifier.bundle) return 'suspended'
    const capability = this.verifier.verify(token)
    // A rotation waits only for workers that hold a lease. The renewal that brings one back also brings its keys.
    if ('verdict' in capability)
      return capability.reason === 'unknown_key' && !this.hasLease() ? 'suspended' : capability
    const scope = operationByCode.get(operationCode)?.scope
    if (!scope || scope === 'manager') return deny('purpose')
    const use = checkUse(capability, presenter, scope, this.clock.now())
    if (use.verdict !== 'Accept') return use

    const standing = this.standingOf(capability.execution.sandbox)
    const match = compare(capability.execution, standing?.identity)
    if (match.verdict === 'Deny') return match
    if (standing?.distrust) return standing.distrust
    if (match.verdict !== 'Accept') return match
    if (standing?.isFenced) return refresh('fenced')
    if (!standing?.openBridge || this.clock.uptime() >= standing.leaseEnds) return 'suspended'
    return { capability, bridge: standing.openBridge } as Admitted
  }
}
