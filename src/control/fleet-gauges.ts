import type { Meter } from '../common/meter.ts'
import type { Fleet, Worker } from './fleet.ts'

export const workerStates = ['ready', 'draining', 'unreachable'] as const

export const stateOf = (fleet: Fleet, worker: Worker): (typeof workerStates)[number] =>
  !fleet.isLive(worker) ? 'unreachable' : worker.draining ? 'draining' : 'ready'

/** These are read from the database, so every replica reports the whole cluster. */
export function measureFleet(fleet: Fleet, meter: Meter): void {
  meter.gauge('workers', async () => {
    const byState = Map.groupBy(await fleet.list(), (worker) => stateOf(fleet, worker))
    return workerStates.map((state) => [{ state }, byState.get(state)?.length ?? 0])
  })
  meter.gauge('slots', async () => {
    let [used, free] = [0, 0]
    for (const worker of await fleet.list()) {
      used += worker.sandboxes
      if (stateOf(fleet, worker) === 'ready') free += Math.max(0, worker.slots - worker.sandboxes)
    }
    return [
      [{ state: 'used' }, used],
      [{ state: 'free' }, free],
    ]
  })
}
