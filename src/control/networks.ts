import type { Clock } from '../common/clock.ts'
import { BerthError, hasCode, messageOf } from '../common/errors.ts'
import { HOUR, KiB, limits } from '../common/limits.ts'
import type { WorkerId } from '../identity/execution.ts'
import type { Activation, EgressProxy, Injection, Resident } from '../wire/cluster-calls.ts'
import { bestMatch, toHostName } from '../wire/egress.ts'
import { isOnWorker } from './lifecycle/machine.ts'
import type { Signer } from './signer.ts'
import { findSandbox, type Sandbox } from './store/sandboxes.ts'
import type { Database } from './store/schema.ts'
import { secretsNamedIn, type Vault } from './vault.ts'

/** What a sandbox may reach, and with which credentials. */
export interface EgressSettings {
  allow: string[]
  deny: string[]
  /** The headers to set, by host. They may hold credentials, or placeholders for secrets. */
  rules: Record<string, Record<string, string>>
  proxy?: EgressProxy
}

/** The CA that every guest trusts. */
export interface GuestAuthority {
  cert: string
  certify(host: string): Promise<{ cert: string; key: string }>
}

const UNRESTRICTED: EgressSettings = { allow: [], deny: [], rules: {} }
/** Well inside a certificate's life. */
const CERTIFICATE_REUSE = HOUR / 4
const CACHED_CERTIFICATES = 10_000

/** Keeps sandboxes' egress settings encrypted, and gives each gateway only what it needs, when it needs it. */
export class Networks {
  readonly #certificates = new Map<string, { pair: Promise<{ cert: string; key: string }>; at: number }>()

  constructor(
    private readonly db: Database,
    private readonly signer: Pick<Signer, 'seal' | 'unseal'>,
    private readonly vault: Vault,
    private readonly authority: GuestAuthority,
    private readonly clock: Clock,
  ) {}

  /** Fails if a rule names a secret that the tenant does not have. */
  async seal(tenant: string, settings: EgressSettings): Promise<string> {
    const text = JSON.stringify(settings)
    if (text.length > limits.egressSettings)
      throw new BerthError('too_large', `the network options are over ${limits.egressSettings / KiB} KiB`)
    if (secretsNamedIn(text).length > limits.secretsInRules) {
      throw new BerthError('too_large', `the rules can refer to secrets ${limits.secretsInRules} times`)
    }
    const headers = Object.values(settings.rules).flatMap(Object.entries<string>)
    await this.#filled(
      tenant,
      headers.filter(([, value]) => secretsNamedIn(value).length > 0),
      'invalid_argument',
    )
    return this.signer.seal(text, tenant)
  }

  settingsOf({ tenant, spec }: Pick<Sandbox, 'tenant' | 'spec'>): EgressSettings {
    return spec.sealedEgress ? JSON.parse(this.signer.unseal(spec.sealedEgress, tenant)) : UNRESTRICTED
  }

  forActivation(sandbox: Sandbox): Activation['network'] {
    const { allow, deny, rules, proxy } = this.settingsOf(sandbox)
    const egress = { allow, deny, inject: Object.keys(rules) }
    return { egress, proxy, hostPort: sandbox.spec.hostPort, caCertificate: this.authority.cert }
  }

  /** Only for the worker that holds that very generation, and only for a host that its rules name. */
  async injection(worker: WorkerId, { sandbox: id, generation }: Resident, host: string): Promise<Injection> {
    const sandbox = await findSandbox(this.db, id)
    const state = sandbox?.state
    const isTheirs =
      state && isOnWorker(state.phase) && state.generation === generation && state.placement.worker === worker
    const rules = sandbox && isTheirs && toHostName(host) === host ? this.settingsOf(sandbox).rules : {}
    const headers = rules[bestMatch(Object.keys(rules), host) ?? '']
    if (!sandbox || !headers) throw new BerthError('permission_denied', `the sandbox has no rule for ${host}`)
    const filled = await this.#filled(sandbox.tenant, Object.entries(headers), 'permission_denied')
    return { ...(await this.#certificate(`${id} ${host}`, host)), headers: Object.fromEntries(filled) }
  }

  async #filled(tenant: string, headers: [string, string][], code: 'invalid_argument' | 'permission_denied') {
    const filled: [string, string][] = []
    for (const [name, value] of headers) {
      const text = await this.vault.fill(tenant, value).catch((error) => {
        throw hasCode(error, 'not_found')
          ? new BerthError(code, `the rule for the header ${name} fails: ${messageOf(error)}`)
          : error
      })
      filled.push([name, text])
    }
    return filled
  }

  #certificate(key: string, host: string) {
    const known = this.#certificates.get(key)
    if (known && this.clock.now() - known.at < CERTIFICATE_REUSE) return known.pair
    if (this.#certificates.size >= CACHED_CERTIFICATES) this.#certificates.clear()
    const pair = this.authority.certify(host)
    this.#certificates.set(key, { pair, at: this.clock.now() })
    return pair
  }
}
