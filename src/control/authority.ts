import { timingSafeEqual } from 'node:crypto'
import type { Clock } from '../common/clock.ts'
import { BerthError, hasCode, sandboxGone } from '../common/errors.ts'
import { CAPABILITY_LIFETIME } from '../identity/capability.ts'
import type { EdgeIdentity, ExecutionIdentity, SandboxId } from '../identity/execution.ts'
import type { Scope } from '../identity/scope.ts'
import type { WorkerAddress } from '../wire/link-pool.ts'
import type { ApiKey, ApiKeys } from './api-keys.ts'
import type { Fleet } from './fleet.ts'
import { Overtaken } from './lifecycle/ledger.ts'
import type { Lifecycle } from './lifecycle/lifecycle.ts'
import { identityOf } from './lifecycle/machine.ts'
import type { Signer, TokenKind } from './signer.ts'
import { findSandbox, type PortSettings, type Sandbox } from './store/sandboxes.ts'
import type { Database } from './store/schema.ts'

/** Someone who claims the right to use a sandbox. */
export interface Caller {
  sandbox: string
  token: string
  /** For logs alone. */
  requestId?: string
}

/** The finding, at one moment, that a caller may use a sandbox. */
export interface Authorization {
  sandbox: SandboxId
  at: number
  /** Whose request rate an access token draws on. */
  tenant?: string
  /** For a visitor to a service port. */
  ports?: PortSettings
}

/** The execution selected for a caller, with the signed proof of that selection. */
export interface Route {
  execution: ExecutionIdentity
  history: string
  worker: WorkerAddress
  capability: string
}

export function isSameSecret(a: string, b: string): boolean {
  const [left, right] = [Buffer.from(a), Buffer.from(b)]
  return left.length === right.length && timingSafeEqual(left, right)
}

interface Dependencies {
  db: Database
  edge: EdgeIdentity
  signer: Signer
  apiKeys: ApiKeys
  fleet: Fleet
  lifecycle: Lifecycle
  /** The operator's switch: no sandbox's ports are public. */
  privatePorts?: boolean
  clock: Clock
}

/** Authorizes callers for sandboxes, and selects executions for them. */
export class Authority {
  constructor(private readonly deps: Dependencies) {}

  /** The caller has shown that the sandbox is its tenant's. */
  async issueToken(sandbox: SandboxId, apiKey: string): Promise<string> {
    await this.deps.db
      .insertInto('grants')
      .values({ sandbox, api_key: apiKey, issued_at: Math.round(this.deps.clock.now()) })
      .onConflict((conflict) => conflict.doNothing())
      .execute()
    return this.deps.signer.token('access', sandbox, apiKey)
  }

  /** The newest tokens issued since then, for sandboxes that have not ended. */
  async tokensSince(since: number, limit: number): Promise<(Caller & { issuedAt: number })[]> {
    const rows = await this.deps.db
      .selectFrom('grants')
      .innerJoin('sandboxes', 'sandboxes.id', 'grants.sandbox')
      .select(['sandbox', 'api_key', 'issued_at'])
      .where('issued_at', '>=', since)
      .where('phase', '!=', 'ended')
      .orderBy('issued_at', 'desc')
      .limit(limit)
      .execute()
    const { signer } = this.deps
    return rows.map(({ sandbox, api_key, issued_at }) => ({
      sandbox,
      token: signer.token('access', sandbox, api_key),
      issuedAt: issued_at,
    }))
  }

  hasPrivatePorts({ spec }: Sandbox): boolean {
    return Boolean(this.deps.privatePorts || spec.ports?.isPrivate)
  }

  trafficToken(sandbox: Sandbox, apiKey: string): string | undefined {
    const isNeeded = this.hasPrivatePorts(sandbox) || sandbox.spec.guardedPorts?.length
    return isNeeded ? this.deps.signer.token('traffic', sandbox.id, apiKey) : undefined
  }

  /** HTTP to a service port needs the traffic token, if it is private or guarded. All else needs the access token. */
  async authorize(caller: Caller, { protocol, port }: Scope): Promise<Authorization> {
    const authorization = { sandbox: caller.sandbox as SandboxId, at: this.deps.clock.now() }
    if (protocol !== 'http') return { ...authorization, tenant: (await this.#requireToken('access', caller)).tenant }
    const sandbox = await this.#present(caller.sandbox)
    const isGuarded = sandbox.spec.guardedPorts?.some((guarded) => guarded === port) ?? false
    const isPrivate = isGuarded || this.hasPrivatePorts(sandbox)
    if (isPrivate) await this.#requireToken('traffic', caller)
    return { ...authorization, ports: { https: [], ...sandbox.spec.ports, isPrivate } }
  }

  /**
   * Undefined while the sandbox is between executions. The capability's time runs from the authorization, so
   * selecting again never extends a caller's rights.
   */
  async select(
    authorization: Authorization,
    scope: Scope,
    { mayWake }: { mayWake: boolean },
  ): Promise<Route | undefined> {
    const { signer, edge, fleet, lifecycle } = this.deps
    const { id, state } = await this.#present(authorization.sandbox)
    if (state.phase.name === 'paused') {
      if (!mayWake || !state.phase.wake) throw sandboxGone(id, 'it is paused; connect to it to resume it')
      await lifecycle.wake(id).catch((error) => {
        // Another controller is resuming it, or it has been deleted. The next selection finds out which.
        if (!(error instanceof Overtaken || hasCode(error, 'not_found'))) throw error
      })
      return undefined
    }
    if (state.phase.name !== 'running') return undefined
    const execution = identityOf(id, state)
    const worker = await fleet.get(state.placement.worker)
    const expires = Math.floor(authorization.at + CAPABILITY_LIFETIME)
    const capability = signer.sign({ execution, edge, ...scope, expires })
    return { execution, history: state.history, worker: { worker: worker.id, address: worker.address }, capability }
  }

  async #requireToken(kind: TokenKind, { sandbox, token }: Caller): Promise<ApiKey> {
    const { signer, apiKeys } = this.deps
    const [code, header] =
      kind === 'access'
        ? (['unauthenticated', 'X-Access-Token'] as const)
        : (['permission_denied', 'E2B-Traffic-Access-Token'] as const)
    const [apiKey = ''] = token.split('-', 1)
    if (!isSameSecret(token, signer.token(kind, sandbox, apiKey))) {
      await this.#present(sandbox)
      throw new BerthError(code, `the ${header} header is missing, or is not this sandbox's`)
    }
    const key = await apiKeys.findValid(apiKey)
    if (!key) throw new BerthError(code, `the API key that obtained this ${kind} token has expired or been revoked`)
    return key
  }

  async #present(id: string) {
    const sandbox = await findSandbox(this.deps.db, id)
    if (!sandbox) throw sandboxGone(id, 'there is no such sandbox')
    const { phase } = sandbox.state
    if (phase.name === 'ended') throw sandboxGone(id, phase.reason)
    if (phase.name === 'lost')
      throw sandboxGone(id, `${phase.reason}; POST /berth/v1/sandboxes/${id}/recover can roll it back`)
    return sandbox
  }
}
