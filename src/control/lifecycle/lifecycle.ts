import { type Clock, sleep } from '../../common/clock.ts'
import { BerthError, toBerthError } from '../../common/errors.ts'
import { limits, SECOND } from '../../common/limits.ts'
import type { Placement, SandboxId, WorkerId } from '../../identity/execution.ts'
import { type SnapshotRef, shortfall } from '../../wire/cluster-calls.ts'
import type { Fleet, Wish } from '../fleet.ts'
import type { Networks } from '../networks.ts'
import { lockQuotas, requireRoomToResume } from '../quotas.ts'
import type { Replicas } from '../replicas.ts'
import { findByIdempotencyKey, insertSandbox, replaceSpec, type Sandbox, type SandboxSpec } from '../store/sandboxes.ts'
import type { Database } from '../store/schema.ts'
import { referTo, requireReferenced } from '../store/snapshot-references.ts'
import { DEFAULT_LIFE, Driver, type Outcome, unreachable } from './driver.ts'
import { type Ledger, Overtaken } from './ledger.ts'
import * as machine from './machine.ts'
import { Turns } from './turns.ts'

export interface NewSandbox {
  tenant: string
  template: string
  spec: SandboxSpec
  snapshot?: SnapshotRef
  lifeMs: number
  idempotencyKey?: string
  /** As against a snapshot, a fork or a step of a build. Only these are pooled. */
  isFromTemplate?: boolean
}

const SLOW_START = 5 * SECOND

const noRoom = () => new BerthError('unavailable', 'no worker has room for another sandbox; try again shortly')
function wrongState({ id, state: { phase } }: Sandbox, advice = ''): BerthError {
  const way =
    phase.name === 'lost' ? `: ${phase.reason}. Go back to a snapshot with POST /berth/v1/sandboxes/${id}/recover` : ''
  return new BerthError('wrong_state', `sandbox ${id} is ${phase.name}${way || advice}`)
}

/** What can be asked of a sandbox. Requests for one sandbox take turns; a delete alone jumps the queue. */
export class Lifecycle {
  readonly #turns: Turns
  readonly #driver: Driver
  #closed = false

  constructor(
    private readonly db: Database,
    private readonly ledger: Ledger,
    private readonly fleet: Fleet,
    private readonly clock: Clock,
    private readonly newId: () => string,
    networks: Pick<Networks, 'forActivation'>,
    replicas: Pick<Replicas, 'isAlive'>,
  ) {
    this.#driver = new Driver(ledger, fleet, clock, newId, networks)
    this.#turns = new Turns({ ledger, driver: this.#driver, fleet, replicas, clock })
  }

  /** From now on nothing is started or resumed. */
  close(): void {
    this.#closed = true
  }

  isBusy(id: SandboxId): boolean {
    return this.#turns.queue.isBusy(id)
  }

  get isIdle(): boolean {
    return this.#turns.queue.isEmpty
  }

  async create(request: NewSandbox): Promise<Sandbox> {
    const { tenant, template, spec, snapshot, lifeMs, idempotencyKey, isFromTemplate } = request
    const id = this.newId() as SandboxId
    const made = await this.db.transaction().execute(async (tx) => {
      const requireRoom = await lockQuotas(tx, tenant, ['sandboxes', 'runningSandboxes'])
      const earlier = idempotencyKey && (await findByIdempotencyKey(tx, tenant, idempotencyKey))
      if (earlier) return earlier
      await requireRoom()
      const placement = await this.#place({ needs: snapshot?.needs }, tx)
      const state = machine.created(placement, this.newId(), snapshot, isFromTemplate)
      await referTo(tx, spec, snapshot)
      const startedAt = Math.round(this.clock.now())
      const sandbox = {
        id,
        tenant,
        template,
        spec,
        state,
        epoch: 1,
        owner: this.ledger.owner,
        startedAt,
        endsAt: startedAt + lifeMs,
      }
      if (await insertSandbox(tx, sandbox, idempotencyKey)) return sandbox
      return (await findByIdempotencyKey(tx, tenant, idempotencyKey ?? '')) ?? Promise.reject(new Overtaken())
    })
    return this.#turns.queue.run(made.id, async () => {
      const outcome = await this.#turns.settle(made.id)
      if (outcome.sandbox.state.phase.name === 'paused') return outcome.sandbox
      const sandbox = this.#running(outcome)
      // A slow start, as when an image must be fetched, does not come out of its life.
      const now = this.clock.now()
      const wasSlow = made.id === id && now - made.startedAt > SLOW_START
      return wasSlow ? this.ledger.commit(sandbox, sandbox.state, { endsAt: now + lifeMs }) : sandbox
    })
  }

  /** Resumes it if need be. Its end is put off to `lifeMs` from now, and never brought forward. */
  connect(id: SandboxId, lifeMs: number, { reboot = false } = {}): Promise<Sandbox & { wasPaused?: true }> {
    return this.withTurn(id, async (found) => {
      let sandbox = found
      if (reboot && sandbox.state.phase.name === 'paused' && sandbox.state.snapshot?.memory) {
        // Only a running guest can give up its disk.
        sandbox = await this.#pause(await this.#resume(sandbox, lifeMs), { memory: false, wake: false })
      }
      if (sandbox.state.phase.name === 'paused') return { ...(await this.#resume(sandbox, lifeMs)), wasPaused: true }
      await this.#requireServing(sandbox)
      const endsAt = this.clock.now() + lifeMs
      return endsAt > sandbox.endsAt ? this.ledger.commit(sandbox, sandbox.state, { endsAt }) : sandbox
    })
  }

  /** Resumes it if it is paused in a way that any request may end. */
  wake(id: SandboxId): Promise<unknown> {
    return this.withTurn(id, async (sandbox) => {
      const { phase } = sandbox.state
      if (phase.name === 'paused' && phase.wake) await this.#resume(sandbox, Math.max(phase.remainingMs, DEFAULT_LIFE))
    })
  }

  setLife(id: SandboxId, lifeMs: number): Promise<Sandbox> {
    return this.withTurn(id, async (sandbox) => {
      const { phase } = sandbox.state
      // A request counts as access, so for a sandbox that access resumes, this must not fail.
      if (phase.name === 'paused' && phase.wake) return this.#resume(sandbox, lifeMs)
      if (phase.name === 'paused') throw wrongState(sandbox, '; connect to it first')
      return this.ledger.commit(sandbox, sandbox.state, { endsAt: this.clock.now() + lifeMs })
    })
  }

  pause(id: SandboxId, { memory }: { memory: boolean }): Promise<Sandbox> {
    return this.withTurn(id, async (sandbox) => {
      if (sandbox.state.phase.name === 'paused')
        throw new BerthError('already_exists', `sandbox ${id} is already paused`)
      await this.#requireServing(sandbox)
      return this.#pause(sandbox, { memory, wake: memory && sandbox.spec.autoResume })
    })
  }

  move(id: SandboxId, to: WorkerId | undefined): Promise<Sandbox> {
    return this.withTurn(id, async (sandbox) => {
      await this.#requireServing(sandbox)
      const from = sandbox.state.placement.worker
      const chosen = await this.fleet.get(to ?? from)
      const wish = { prefer: to, avoid: [from], needs: sandbox.state.needs }
      const target = to && to === from ? to : (await this.fleet.choose(wish))?.worker
      if (!target || (to && target !== to)) {
        const lack = to ? wish.needs && shortfall(chosen.offer, wish.needs) : await this.fleet.unmet(wish)
        const whom = to
          ? `worker ${to} cannot take the sandbox`
          : `no other worker ${lack ? 'can take it' : 'has room'}`
        throw lack ? new BerthError('snapshot_unusable', `${whom}: ${lack}`) : new BerthError('unavailable', whom)
      }
      const outcome = await this.#save(sandbox, { memory: true, wake: true, moveTo: target })
      const { generation, placement } = outcome.sandbox.state
      if (generation === sandbox.state.generation || placement.worker !== target) throw toBerthError(outcome.setback)
      return this.#running(outcome)
    })
  }

  /** A running sandbox gets the settings with a new activation, so that a crash cannot leave it with the old. */
  setEgress(id: SandboxId, sealedEgress: string): Promise<unknown> {
    return this.withTurn(id, async (sandbox) => {
      const isPaused = sandbox.state.phase.name === 'paused'
      if (!isPaused) await this.#requireServing(sandbox)
      const changed = await this.ledger.commit(sandbox, isPaused ? sandbox.state : machine.reactivated(sandbox.state), {
        detail: { reason: 'its network options changed' },
        provided: (tx) => replaceSpec(tx, id, { ...sandbox.spec, sealedEgress }),
      })
      return isPaused || this.#running(await this.#driver.drive(changed))
    })
  }

  /** Gets it off a worker: to another if one has room, or else paused until the next request. */
  evacuate(id: SandboxId, from: WorkerId | undefined): Promise<unknown> {
    return this.withTurn(id, async (sandbox) => {
      const { phase, placement, needs } = sandbox.state
      if (phase.name !== 'running' || (from && placement.worker !== from)) return
      await this.#requireServing(sandbox)
      const moveTo = from && !this.#closed ? (await this.fleet.choose({ avoid: [from], needs }))?.worker : undefined
      const outcome = await this.#save(sandbox, { memory: true, wake: true, moveTo })
      if (outcome.sandbox.state.generation === sandbox.state.generation && outcome.setback) throw outcome.setback
    })
  }

  /** The owner's choice to give up all that happened since a snapshot. */
  recover(id: SandboxId, chosen: SnapshotRef | undefined): Promise<Sandbox> {
    return this.#turns.queue.run(id, async () => {
      const sandbox = await this.ledger.load(id)
      const { phase, placement } = sandbox.state
      const snapshot = chosen ?? sandbox.state.snapshot
      const fencedIn = async (db?: Database) => {
        const worker = await this.fleet.get(placement.worker, db)
        if (phase.name === 'lost') return 0
        if (!machine.isOnWorker(phase) || this.fleet.isLive(worker)) {
          throw wrongState(sandbox, '; only an unreachable or lost sandbox can be recovered')
        }
        return this.fleet.fencedAt(worker) - this.clock.now()
      }
      const wait = await fencedIn()
      if (!snapshot) throw new BerthError('wrong_state', `sandbox ${id} has no snapshot to go back to`)
      await this.#place({ needs: snapshot.needs })
      await sleep(this.clock, Math.max(0, wait + 1))
      const rest = { ...this.#driver.rest(sandbox, false), isRollback: true }
      const paused = await this.ledger.commit(
        sandbox,
        machine.rolledBack(sandbox.state, snapshot, this.newId(), rest),
        {
          detail: { reason: `rolled back to snapshot ${snapshot.id}` },
          provided: async (tx) => {
            await this.fleet.lock(placement.worker, tx)
            if ((await fencedIn(tx)) > 0) throw new Overtaken()
            await requireReferenced(tx, snapshot.id)
          },
        },
      )
      return this.#resume(paused, phase.name === 'lost' ? DEFAULT_LIFE : Math.max(rest.remainingMs, DEFAULT_LIFE))
    })
  }

  /** Needs no turn and no worker. Whatever is under way fails at its next commit. */
  async kill(id: SandboxId): Promise<void> {
    for (;;) {
      try {
        return await this.#end(await this.ledger.load(id), 'it was killed')
      } catch (error) {
        if (!(error instanceof Overtaken)) throw error
      }
    }
  }

  /** Acts on its timeout, unless that has been put off. Time on an unreachable worker does not count. */
  expire(id: SandboxId): Promise<unknown> {
    return this.withTurn(id, async (sandbox) => {
      const { spec, state } = sandbox
      if (sandbox.endsAt > this.clock.now() || state.phase.name === 'paused') return
      if (state.phase.name === 'lost' && spec.onTimeout !== 'kill') {
        // Its owner asked for it to be kept, and there is nothing left to pause.
        return this.ledger.commit(sandbox, state, { endsAt: this.clock.now() + limits.sandboxLifetime })
      }
      if (state.phase.name !== 'lost') await this.#requireServing(sandbox)
      // If a renewal is why the worker is reachable, it has also given back the time for which the guest was frozen.
      if ((await this.ledger.load(id)).endsAt > this.clock.now()) return
      if (spec.onTimeout === 'kill') return this.#end(sandbox, 'it reached its timeout')
      await this.#pause(sandbox, { memory: spec.onTimeout === 'pause', wake: spec.autoResume })
    })
  }

  /** Finishes what is under way, and mends what the worker says is amiss. */
  tend(id: SandboxId): Promise<unknown> {
    return this.withTurn(id, (sandbox) => this.mend(sandbox))
  }

  /** The same, for a caller that has its turn. */
  async mend(sandbox: Sandbox): Promise<void> {
    if (sandbox.state.phase.name !== 'running') return
    await this.#driver.drive(await this.#driver.examine(sandbox, await this.fleet.get(sandbox.state.placement.worker)))
  }

  /** Runs `action` on the sandbox at rest, once whatever was under way has been finished. */
  withTurn<T>(id: SandboxId, action: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    return this.#turns.take(id, action)
  }

  async #place(wish: Wish, db?: Database): Promise<Placement> {
    if (this.#closed) throw new BerthError('unavailable', 'Berth is shutting down')
    const placement = await this.fleet.choose(wish, db)
    if (placement) return placement
    const lack = await this.fleet.unmet(wish, db)
    throw lack ? new BerthError('snapshot_unusable', `no worker can restore the snapshot: ${lack}`) : noRoom()
  }

  async #resume(sandbox: Sandbox, lifeMs: number): Promise<Sandbox> {
    const { state } = sandbox
    if (state.phase.name !== 'paused') throw wrongState(sandbox)
    const placement = await this.#place({ prefer: state.placement.worker, needs: state.snapshot?.needs })
    const next = machine.resumed(state, state.phase, placement)
    const provided = (tx: Database) => requireRoomToResume(tx, sandbox)
    const starting = await this.ledger.commit(sandbox, next, { endsAt: this.clock.now() + lifeMs, provided })
    return this.#running(await this.#driver.drive(starting))
  }

  async #pause(sandbox: Sandbox, how: { memory: boolean; wake: boolean }): Promise<Sandbox> {
    const outcome = await this.#save(sandbox, how)
    if (outcome.sandbox.state.phase.name !== 'paused') throw toBerthError(outcome.setback)
    return outcome.sandbox
  }

  async #save(sandbox: Sandbox, { wake, ...how }: { memory: boolean; wake: boolean; moveTo?: WorkerId }) {
    const plan = { ...how, snapshot: this.newId(), paused: this.#driver.rest(sandbox, wake) }
    const detail = { reason: how.moveTo ? `moving to ${how.moveTo}` : 'pausing' }
    return this.#driver.drive(await this.ledger.commit(sandbox, machine.saving(sandbox.state, plan), { detail }))
  }

  async #end(sandbox: Sandbox, reason: string): Promise<void> {
    await this.ledger.commit(sandbox, machine.ended(sandbox.state, reason), { endsAt: this.clock.now() })
    if (machine.isOnWorker(sandbox.state.phase)) await this.#driver.retire(sandbox)
  }

  #running({ sandbox, setback }: Outcome): Sandbox {
    if (sandbox.state.phase.name === 'running') return sandbox
    throw setback ? toBerthError(setback) : wrongState(sandbox)
  }

  async #requireServing(sandbox: Sandbox): Promise<void> {
    const { phase, placement } = sandbox.state
    if (phase.name !== 'running') throw wrongState(sandbox)
    if (!this.fleet.isLive(await this.fleet.get(placement.worker))) throw unreachable(sandbox)
  }
}
