import { backoff, type Clock, sleep, within } from '../../common/clock.ts'
import { BerthError, hasCode, messageOf } from '../../common/errors.ts'
import { MINUTE, SECOND } from '../../common/limits.ts'
import type { Placement } from '../../identity/execution.ts'
import type { Needs, Surpassed } from '../../wire/cluster-calls.ts'
import { GUEST_TRUST_VARIABLES } from '../../wire/guest-layout.ts'
import type { Fleet, Worker } from '../fleet.ts'
import type { Networks } from '../networks.ts'
import type { Sandbox } from '../store/sandboxes.ts'
import { type Ledger, Overtaken } from './ledger.ts'
import * as machine from './machine.ts'

/** The least time that a sandbox gets when a request resumes it. */
export const DEFAULT_LIFE = 5 * MINUTE
const CLEAN_UP_WAIT = 5 * SECOND
const MAX_SETBACKS = 8
/** When each try waits out a store that hangs, the caller should hear before its own timeout. */
const SLOW_SETBACKS = 25 * SECOND
/** How many unanswered launches, about a second's worth, before another worker is tried. */
const PATIENCE = 8

export const unreachable = ({ id, state }: Sandbox) =>
  new BerthError(
    'unavailable',
    `sandbox ${id} is unreachable: worker ${state.placement.worker} has stopped renewing its lease. Wait for the ` +
      `worker, or go back to a snapshot with POST /berth/v1/sandboxes/${id}/recover`,
  )

export interface Outcome {
  sandbox: Sandbox
  /** The first thing that went wrong on the way. The sandbox is at rest all the same. */
  setback?: unknown
}

/**
 * Takes a sandbox from whatever state it is in to one of rest. It keeps nothing in memory between steps, so any
 * controller can finish what another began; the loser of a race between two fails its next commit.
 */
export class Driver {
  constructor(
    private readonly ledger: Ledger,
    private readonly fleet: Fleet,
    private readonly clock: Clock,
    private readonly newId: () => string,
    private readonly networks: Pick<Networks, 'forActivation'>,
  ) {}

  /** Throws, leaving the operation for later, if the worker that it needs is unreachable. */
  async drive(start: Sandbox): Promise<Outcome> {
    let sandbox = start
    const setbacks: unknown[] = []
    const impatientAt = this.clock.uptime() + SLOW_SETBACKS
    for (let silences = 0; machine.isUnderWay(sandbox.state.phase); ) {
      const isLate = setbacks.length > 2 && this.clock.uptime() > impatientAt
      if (setbacks.length > MAX_SETBACKS || isLate) throw setbacks[0]
      const worker = await this.fleet.get(sandbox.state.placement.worker)
      try {
        sandbox = await this.#step(sandbox, worker, setbacks)
        silences = 0
      } catch (error) {
        // The call may yet take effect, so only the same call may follow it. But a launch alone never serves.
        if (!hasCode(error, 'no_answer')) throw error
        const next = silences >= PATIENCE && (await this.#nextWorker(sandbox))
        if (next) {
          setbacks.push(error)
          sandbox = await this.#launchFailed(sandbox, next, messageOf(error))
          silences = 0
        }
        await sleep(this.clock, backoff(silences++))
        if ((await this.ledger.load(sandbox.id)).epoch !== sandbox.epoch) throw new Overtaken()
      }
    }
    return { sandbox, setback: setbacks[0] }
  }

  /** Asks the worker how a resident is, and starts on whatever that calls for. */
  async examine(sandbox: Sandbox, worker: Worker): Promise<Sandbox> {
    const { id, state } = sandbox
    const health = await (await this.fleet.call(worker)).inspect({ sandbox: id, generation: state.generation })
    if (health.state === 'dead') {
      const after = await this.ledger.commit(
        sandbox,
        machine.died(state, health.reason, await this.ledger.hasSnapshots(id)),
      )
      await this.retire(sandbox)
      return after
    }
    if (health.activation > state.activation) {
      // The database has been restored from a backup, and its routes would be refused for good.
      return this.ledger.commit(
        sandbox,
        machine.reactivated({ ...state, activation: health.activation }, worker.placement),
      )
    }
    if (health.state === 'well' && state.phase.name === 'running') return sandbox
    if (health.state !== 'cut_off') return this.ledger.commit(sandbox, machine.reactivated(state, worker.placement))
    // A transport cannot be handed to a new bridge, so the guest is saved and restored where it is.
    const plan = { snapshot: this.newId(), memory: true, moveTo: worker.id, paused: this.rest(sandbox, true) }
    return this.ledger.commit(sandbox, machine.saving(state, plan), { detail: { reason: 'its bridge is gone' } })
  }

  rest({ endsAt }: Sandbox, wake: boolean): machine.Paused {
    return { name: 'paused', wake, remainingMs: Math.max(0, endsAt - this.clock.now()) }
  }

  /** Tells a generation's worker to destroy it. If that fails, the worker learns at its next renewal. */
  async retire({ id, state }: Sandbox): Promise<void> {
    const tell = async () => {
      const worker = await this.fleet.get(state.placement.worker)
      if (!this.fleet.isLive(worker)) return
      await (await this.fleet.call(worker)).retire({ sandbox: id, generation: state.generation })
    }
    await within(this.clock, CLEAN_UP_WAIT, tell(), () => new Error('no answer')).catch(() => {})
  }

  #step(sandbox: Sandbox, worker: Worker, setbacks: unknown[]): Promise<Sandbox> {
    const { phase } = sandbox.state
    if (phase.name === 'starting') return this.#launch(sandbox, worker, setbacks)
    if (!this.fleet.isLive(worker)) throw unreachable(sandbox)
    if (phase.name === 'saving') return this.#save(sandbox, phase, worker, setbacks)
    return this.#activate(sandbox, worker, setbacks)
  }

  async #launch(sandbox: Sandbox, worker: Worker, setbacks: unknown[]): Promise<Sandbox> {
    const { id, spec, state } = sandbox
    const isMove = 'keepStreams' in state.phase && state.phase.keepStreams
    let needs: Needs | Surpassed
    try {
      if (!this.fleet.isLive(worker)) throw new BerthError('unavailable', `worker ${worker.id} is unreachable`)
      // Its drain may have begun since it was chosen, and then has not seen this sandbox.
      if (worker.draining && !isMove) throw new BerthError('unavailable', `worker ${worker.id} is draining`)
      needs = await (await this.fleet.call(worker)).launch({
        sandbox: id,
        generation: state.generation,
        boot: worker.placement.boot,
        image: spec.image,
        resources: spec.resources,
        snapshot: state.snapshot,
        isFromTemplate: state.phase.name === 'starting' && state.phase.isFromTemplate,
      })
    } catch (error) {
      const reason = noteSetback(error, setbacks)
      return this.#launchFailed(sandbox, await this.#nextWorker(sandbox), reason)
    }
    if ('surpassedBy' in needs) return this.ledger.commit(sandbox, machine.surpassed(state, needs.surpassedBy))
    return this.ledger.commit(sandbox, machine.reactivated({ ...state, needs }, worker.placement))
  }

  async #nextWorker({ state: { phase, placement, snapshot } }: Sandbox): Promise<Placement | undefined> {
    if (phase.name !== 'starting') return undefined
    return this.fleet.choose({ avoid: [...phase.tried, placement.worker], needs: snapshot?.needs })
  }

  #launchFailed(sandbox: Sandbox, next: Placement | undefined, error: string): Promise<Sandbox> {
    return this.ledger.commit(sandbox, machine.launchFailed(sandbox.state, next, error), { detail: { error } })
  }

  async #activate(sandbox: Sandbox, worker: Worker, setbacks: unknown[]): Promise<Sandbox> {
    const { id, template, spec, state } = sandbox
    if (worker.placement.boot !== state.placement.boot) {
      return this.ledger.commit(sandbox, machine.reactivated(state, worker.placement))
    }
    try {
      await (await this.fleet.call(worker)).activate({
        identity: machine.identityOf(id, state),
        history: state.history,
        network: this.networks.forActivation(sandbox),
        env: {
          ...GUEST_TRUST_VARIABLES,
          E2B_SANDBOX: 'true',
          E2B_SANDBOX_ID: id,
          E2B_TEMPLATE_ID: template,
          ...spec.env,
        },
        keepStreams: 'keepStreams' in state.phase && state.phase.keepStreams,
      })
    } catch (error) {
      noteSetback(error, setbacks)
      return this.examine(sandbox, worker)
    }
    return this.ledger.commit(sandbox, machine.activated(state))
  }

  async #save(sandbox: Sandbox, plan: machine.Phase & { name: 'saving' }, worker: Worker, setbacks: unknown[]) {
    const { generation, activation } = sandbox.state
    const request = { sandbox: sandbox.id, generation, activation, snapshot: plan.snapshot, memory: plan.memory }
    const snapshot = await (await this.fleet.call(worker)).checkpoint({ ...request, fence: true }).catch((error) => {
      return noteSetback(error, setbacks)
    })
    if (typeof snapshot === 'string') {
      // Leaving this state voids the snapshot, whether or not one was written, before the fence is lifted.
      const detail = { error: snapshot }
      return this.ledger.commit(sandbox, machine.reactivated(sandbox.state, worker.placement), { detail })
    }
    const target = plan.moveTo && (await this.fleet.get(plan.moveTo)).placement
    const after = await this.ledger.commit(sandbox, machine.saved(sandbox.state, snapshot, target, this.newId()))
    const retired = this.retire(sandbox)
    if (!target) await retired
    return after
  }
}

/** A worker's refusal is final, and the operation turns aside. Silence is not, and is thrown on. */
function noteSetback(error: unknown, setbacks: unknown[]): string {
  if (hasCode(error, 'no_answer')) throw error
  setbacks.push(error)
  return messageOf(error)
}
