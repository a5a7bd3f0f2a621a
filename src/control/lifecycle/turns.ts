import type { Clock } from '../../common/clock.ts'
import { hasCode } from '../../common/errors.ts'
import { KeyedQueue } from '../../common/keyed-queue.ts'
import { limits } from '../../common/limits.ts'
import type { SandboxId } from '../../identity/execution.ts'
import type { Fleet } from '../fleet.ts'
import type { Replicas } from '../replicas.ts'
import type { Sandbox } from '../store/sandboxes.ts'
import { type Driver, type Outcome, unreachable } from './driver.ts'
import { type Ledger, notFound, Overtaken } from './ledger.ts'
import { isUnderWay } from './machine.ts'

const LOOK_AGAIN = 250
const LOST_RACES = 5

interface Dependencies {
  ledger: Ledger
  driver: Driver
  fleet: Fleet
  replicas: Pick<Replicas, 'isAlive'>
  clock: Clock
}

/** Requests for one sandbox take turns: in a queue within a replica, and between replicas by the row's epoch. */
export class Turns {
  readonly queue = new KeyedQueue<SandboxId>()

  constructor(private readonly deps: Dependencies) {}

  /** Runs `action` on the sandbox at rest. It runs again if another replica's first commit came before its own. */
  take<T>(id: SandboxId, action: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    const { ledger } = this.deps
    return this.queue.run(id, async () => {
      for (let lost = 0; ; lost++) {
        let sandbox: Sandbox | undefined
        try {
          sandbox = (await this.settle(id)).sandbox
          if (sandbox.state.phase.name === 'ended') throw notFound(id)
          return await action(sandbox)
        } catch (error) {
          // If a delete is why it failed, it is as if the delete had come first.
          if (!hasCode(error, 'not_found')) await ledger.load(id)
          const hadNotBegun =
            error instanceof Overtaken && error.epoch !== undefined && error.epoch === (sandbox?.epoch ?? error.epoch)
          if (!hadNotBegun || lost === LOST_RACES) throw error
        }
      }
    })
  }

  /**
   * Sees whatever is under way to its end. A live owner is waited for. From any other it is taken over by a commit
   * that changes only the epoch, which fences that owner and leaves the route and its streams as they are.
   */
  async settle(id: SandboxId): Promise<Outcome> {
    const { ledger, driver, fleet, replicas, clock } = this.deps
    for (const patienceEnds = clock.uptime() + limits.stall; ; ) {
      const sandbox = await ledger.load(id)
      if (!isUnderWay(sandbox.state.phase)) return { sandbox }
      const isOwn = sandbox.owner === ledger.owner
      if (isOwn || !(await replicas.isAlive(sandbox.owner))) {
        return driver.drive(isOwn ? sandbox : await ledger.commit(sandbox, sandbox.state))
      }
      if (!fleet.isLive(await fleet.get(sandbox.state.placement.worker))) throw unreachable(sandbox)
      if (clock.uptime() > patienceEnds) throw new Overtaken()
      await this.#change(id)
    }
  }

  async #change(id: SandboxId): Promise<void> {
    const changed = Promise.withResolvers<void>()
    const stops = [this.deps.ledger.watch(id, changed.resolve), this.deps.clock.after(LOOK_AGAIN, changed.resolve)]
    await changed.promise
    for (const stop of stops) stop()
  }
}
