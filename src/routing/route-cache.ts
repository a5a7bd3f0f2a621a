import type { Clock } from '../common/clock.ts'
import type { Authority, Authorization, Caller, Route } from '../control/authority.ts'
import { CAPABILITY_LIFETIME } from '../identity/capability.ts'
import type { ExecutionIdentity } from '../identity/execution.ts'
import type { Scope } from '../identity/scope.ts'

/** Half a capability's life, so that one from the cache is never about to expire. */
export const AUTHORIZATION_REUSE = CAPABILITY_LIFETIME / 2

export interface Selection {
  authorization: Authorization
  route: Route
}

interface Lookup {
  caller: Caller
  scope: Scope
  /** The selection to replace. Neither it nor an earlier execution is handed back; its authorization is, while fresh. */
  previous?: Selection
  /** An execution that refused the operation. Only a later one will do. */
  refused?: ExecutionIdentity
  mayWake: boolean
}

const keyOf = ({ sandbox, token }: Caller, { purpose, access, port, protocol }: Scope) =>
  `${purpose} ${access} ${port} ${protocol} ${sandbox.length} ${sandbox}${token}`

const isLater = (a: ExecutionIdentity, b: ExecutionIdentity) =>
  a.generation > b.generation || (a.generation === b.generation && a.activation > b.activation)

/** Remembers selections. An entry ages from its authorization, and neither a hit nor a repair renews it. */
export class RouteCache {
  readonly #entries = new Map<string, Selection>()

  constructor(
    private readonly authority: Pick<Authority, 'authorize' | 'select'>,
    private readonly clock: Clock,
  ) {}

  isFresh({ authorization }: Selection): boolean {
    const age = this.clock.now() - authorization.at
    return age >= 0 && age < AUTHORIZATION_REUSE
  }

  peek(caller: Caller, scope: Scope): Selection | undefined {
    const entry = this.#entries.get(keyOf(caller, scope))
    return entry && this.isFresh(entry) ? entry : undefined
  }

  /** Undefined if there is no suitable execution yet. */
  async resolve({ caller, scope, previous, refused, mayWake }: Lookup): Promise<Selection | undefined> {
    const suits = ({ route }: Selection) =>
      (!refused || isLater(route.execution, refused)) &&
      !(previous && isLater(previous.route.execution, route.execution))
    const key = keyOf(caller, scope)
    const cached = this.#entries.get(key)
    if (cached && cached !== previous && this.isFresh(cached) && suits(cached)) return cached
    const authorization =
      previous && this.isFresh(previous) ? previous.authorization : await this.authority.authorize(caller, scope)
    const route = await this.authority.select(authorization, scope, { mayWake })
    const selection = route && { authorization, route }
    if (!selection || !suits(selection)) return undefined
    // Compare and swap: another operation may have put a newer route there meanwhile.
    if (this.#entries.get(key) === cached) this.#entries.set(key, selection)
    return selection
  }

  /** Removes that selection, and not one that has replaced it. */
  evict(caller: Caller, scope: Scope, selection: Selection | undefined): void {
    const key = keyOf(caller, scope)
    if (this.#entries.get(key) === selection) this.#entries.delete(key)
  }

  prune(): void {
    for (const [key, entry] of this.#entries) if (!this.isFresh(entry)) this.#entries.delete(key)
  }
}
