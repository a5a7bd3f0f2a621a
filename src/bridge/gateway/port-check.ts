import { checkUse } from '../../identity/capability.ts'
import type { ExecutionIdentity } from '../../identity/execution.ts'
import { type KeyBundle, Verifier } from '../../identity/key-bundle.ts'
import { compare, deny, type Verdict } from '../../identity/verdict.ts'
import { capabilityOf, type Frame, jsonOf } from '../../wire/frame.ts'
import { type Arguments, type Opening, scopeOf } from '../../wire/operations.ts'

/** The gateway's own check of service-port traffic. It trusts nothing that the manager decided. */
export class PortCheck {
  readonly #verifier = new Verifier()

  /** `identity` is the gateway's own activation. This says nothing about which application listens. */
  check(open: Frame, identity: ExecutionIdentity, keys: KeyBundle, now: number): Verdict {
    this.#verifier.install(keys)
    const capability = this.#verifier.verify(capabilityOf(open))
    if ('verdict' in capability) return capability
    const { name, args } = jsonOf(open) as Opening
    if (!name) return deny('presenter')
    const use = checkUse(capability, name.edge, scopeOf('joinPort', args as Arguments['joinPort']), now)
    return use.verdict === 'Accept' ? compare(capability.execution, identity) : use
  }
}
