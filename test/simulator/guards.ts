import type { Edit } from './mutant.ts'
import type { Scenario } from './scenarios.ts'

/** A guard, how to break it, and where the simulator must then find one of these rules broken. */
interface Guard {
  name: string
  edits: Edit[]
  scenario: Scenario
  rules: string[]
}

const ONE_AT_A_TIME = 'one execution at a time'
const SELECTED = 'only the selected execution answers'
const LEASE = 'a lease ends first at the worker'
const ERROR = 'no client sees a needless error'
const BYTES = 'no byte is lost or repeated'
const REPEATED = 'no effect is repeated'
const SWEPT = 'nothing referenced is swept'
const REVOKED = "a revoked key's streams end in time"
const STALE = 'a stale activation never serves'
const REST = 'everything comes to rest'

const guard = (name: string, scenario: Scenario, rules: string | string[], ...edits: Edit[]): Guard => ({
  name,
  scenario,
  rules: [rules].flat(),
  edits,
})

// biome-ignore format: a table, with a line for each guard and one for each edit
export const guards: Guard[] = [
  // Admission
  guard('the comparison of identities in admission', 'moves', SELECTED,
    ['worker/admission.ts', "if (match.verdict !== 'Accept') return match", '']),
  guard('the comparison of generations', 'moves', SELECTED,
    ['identity/verdict.ts', 'selected.generation !== reached.generation', 'false']),
  guard('the comparison of activations', 'outages', SELECTED,
    ['identity/verdict.ts', 'selected.activation !== reached.activation', 'false']),
  guard("the worker's end to a stream whose capability has expired", 'revocations', REVOKED,
    ['worker/node-api.ts', 'hasExpired(passage.admitted.capability, now)', 'false']),

  // Fences and activations
  guard('the fence before a snapshot', 'moves', [ERROR, BYTES, ONE_AT_A_TIME],
    ['worker/execution.ts', "await this.#shut(refresh('fenced'))", '']),
  guard('the refusal of a fenced activation', 'handoffs', STALE,
    ['worker/execution.ts', 'identity.activation <= this.record.fencedThrough', 'false']),
  guard('the refusal of an earlier activation', 'delays', STALE,
    ['worker/execution.ts', '|| identity.activation < (this.identity?.activation ?? 0)', '']),
  guard('the refusal of a checkpoint of an earlier activation', 'delays', ['a handoff keeps the route and streams'],
    ['worker/execution.ts', 'if (activation < (this.identity?.activation ?? 0))', 'if (false)']),
  guard('leaving an unchanged resident alone', 'handoffs', 'a handoff keeps the route and streams',
    ['worker/execution.ts', 'if (this.openBridge && isSameExecution(identity, this.identity)) return', '']),
  guard("a new activation for each of a virtual machine's transports", 'redials', STALE,
    ['worker/execution.ts', 'identity.activation === this.identity?.activation', 'false']),
  guard("hanging up before a virtual machine's snapshot", 'redials', 'a snapshot cuts no open transport',
    ['worker/execution.ts', 'if (cutsTransport) await this.#hangUp()', '']),
  guard('a new activation after an abandoned save', 'delays', [REST, ERROR],
    ['control/lifecycle/machine.ts', 'activation: state.activation + 1', 'activation: 1']),
  guard('retirement', 'handoffs', 'generations never go back',
    ['worker/manager.ts', 'generation <= (this.#retired.get(sandbox)?.generation ?? 0)', 'false']),
  guard('sparing a later generation from a late retirement', 'handoffs', 'no sandbox is lost',
    ['worker/manager.ts', 'if (held && held.generation > generation) return undefined', '']),

  // Leases
  guard('the lease at the bridge', 'lapses', ONE_AT_A_TIME,
    ['bridge/relay.ts', 'this.clock.uptime() >= this.#leaseEnds', 'false']),
  guard('counting the lease from the sending', 'delays', LEASE,
    ['worker/lease-keeper.ts', 'sent + grant.leaseMs', 'clock.uptime() + grant.leaseMs']),
  guard('the margin before a recover', 'lapses', ONE_AT_A_TIME,
    ['control/fleet.ts', 'this.leaseMs * MARGIN_OF_LEASE', '0']),
  guard('the wait for the lease before a recover', 'lapses', ONE_AT_A_TIME,
    ['control/lifecycle/lifecycle.ts', ' || this.fleet.isLive(worker)', ''],
    ['control/lifecycle/lifecycle.ts', 'this.fleet.fencedAt(worker) - this.clock.now()', '0']),
  guard("the second look at the lease, in a recover's commit", 'lapses', ONE_AT_A_TIME,
    ['control/lifecycle/lifecycle.ts', '(await fencedIn(tx)) > 0', 'false']),
  guard('a renewal covering only what is placed', 'lapses', ONE_AT_A_TIME,
    ['worker/manager.ts', 'wanted.get(resident.sandbox) !== resident.generation', 'false'],
    ['worker/manager.ts', 'wanted.get(sandbox) === execution.generation', 'true']),
  guard('the removal of what a renewal leaves out', 'lapses', 'nothing leaks',
    ['worker/manager.ts', 'wanted.get(resident.sandbox) !== resident.generation', 'false']),
  guard('a renewal judging only what was held when it was sent', 'delays', ['no sandbox is lost', ERROR],
    ['worker/manager.ts', 'for (const resident of held.map(residentOf))',
      'for (const resident of [...this.#executions].map(([sandbox, execution]) => residentOf({ sandbox, execution })))']),

  // The ledger and the store
  guard('compare-and-swap on commit', 'handoffs', 'each commit builds on the last',
    ['control/store/sandboxes.ts', ".where('epoch', '=', before.epoch)", '']),
  guard('publishing the new snapshot', 'moves', ['a snapshot is consumed once', 'no acknowledged write is lost', ERROR],
    ['control/lifecycle/machine.ts', '{ ...state, snapshot, history:', '{ ...state, snapshot: state.snapshot ?? snapshot, history:']),
  guard('a new history after a rollback', 'lapses', [REPEATED, ERROR, 'a snapshot is consumed once'],
    ['control/lifecycle/machine.ts', '  snapshot,\n  history,\n})', '  snapshot,\n})']),
  guard("the sweep's regard for a sandbox's snapshot", 'sweeps', SWEPT,
    ['control/store/sandboxes.ts', 'snapshot_id: state.snapshot?.id ?? null', 'snapshot_id: null']),
  guard("the sweep's regard for a snapshot being saved", 'sweeps', SWEPT,
    ['control/store/sandboxes.ts', "state.phase.name === 'saving' ? state.phase.snapshot : null", 'null']),
  guard("the sweep's regard for a user's snapshot", 'sweeps', SWEPT,
    ['control/store/snapshot-references.ts', ".union(db.selectFrom('templates').select('snapshot_id as id').where('snapshot_id', 'in', ids))", '']),
  guard('the refusal of a new reference to a snapshot that has none', 'sweeps', [SWEPT, ERROR],
    ['control/store/snapshot-references.ts', "throw new BerthError('not_found'", "void new BerthError('not_found'"]),
  guard('not counting frozen time against a timeout', 'timeouts', 'no timeout comes early',
    ['control/fleet.ts', 'known && now > known.leaseEnds', 'false']),
  guard('the second look at a timeout, once its worker is known to be live', 'timeouts', 'no timeout comes early',
    ['control/lifecycle/lifecycle.ts', '(await this.ledger.load(id)).endsAt > this.clock.now()', 'false']),

  // Exactly once
  guard("the agent's table of live streams", 'moves', REPEATED,
    ['guest/stream-table.ts', 'known || !this.#run(', '!this.#run(']),
  guard("the agent's table of finished streams", 'stalls', REPEATED,
    ['guest/stream-table.ts', 'edge.finished.has(name.number)', 'false']),
  guard("the agent's low-water mark", 'stalls', REPEATED,
    ['guest/stream-table.ts', 'name.number < edge.floor', 'false']),
  guard("the agent's refusal of an earlier attempt", 'stalls', [REST, ERROR, 'no peer breaks the protocol'],
    ['guest/stream-table.ts', 'name.attempt <= entry.owner.attempt', 'false']),
  guard("the agent's check of the history", 'storms', 'an open runs only in its own history',
    ['guest/stream-table.ts', 'name.history !== this.#history', 'false']),
  guard("the edge's check of the history", 'lapses', 'an open runs only in its own history',
    ['routing/operation.ts', 'history !== this.#history', 'false']),
  guard("the edge's floor staying under what it may still start", 'moves', ERROR,
    ['routing/stream-numbers.ts', 'this.#unconfirmed.get(sandbox)?.values().next().value ?? this.#next', 'this.#next - 1']),
  guard('the offset at which a stream resumes', 'moves', 'no peer breaks the protocol',
    ['routing/operation.ts', 'offset: this.consumed', 'offset: 0']),
  guard('dropping records that were already received', 'moves', BYTES,
    ['wire/stream.ts', 'else if (offset === this.#received) this.#accept(frame)', 'else this.#accept(frame)']),
  guard('sending again what was not acknowledged', 'moves', [ERROR, REST, 'no peer breaks the protocol'],
    ['wire/stream.ts', '    this.#transmitted = 0\n', '']),

  // Authorization
  guard("a repair keeping the authorization's expiry", 'moves', 'repair never extends an authorization',
    ['routing/route-cache.ts', '? previous.authorization', '? { ...previous.authorization, at: this.clock.now() }']),
  guard("a capability's time running from the authorization", 'moves', 'repair never extends an authorization',
    ['control/authority.ts', 'authorization.at + CAPABILITY_LIFETIME', 'this.deps.clock.now() + CAPABILITY_LIFETIME']),
  guard('the check of the API key at each authorization', 'revocations', REVOKED,
    ['control/api-keys.ts', 'row.revoked_at !== null', 'false']),
  guard("the check of the API key's expiry", 'revocations', REVOKED,
    ['control/api-keys.ts', '(row.expires_at ?? Infinity) <= this.#now()', 'false']),
]
