import { backoff, type Clock, sleep } from '../common/clock.ts'
import { hasCode } from '../common/errors.ts'
import type { LeaseKeeper } from './lease-keeper.ts'
import type { SandboxManager } from './manager.ts'

interface Dependencies {
  boot: number
  lease: Pick<LeaseKeeper, 'control' | 'renewSoon'>
  manager: Pick<SandboxManager, 'occupied'>
  clock: Clock
  /** How long it goes on failing while no sandbox leaves. */
  patience: number
}

/** Has its sandboxes moved or paused. One may be placed here meanwhile, or the replica that was asked may die. */
export async function leave({ boot, lease, manager, clock, patience }: Dependencies): Promise<void> {
  let [fewest, patienceEnds] = [Infinity, 0]
  for (let tries = 0; ; await sleep(clock, backoff(tries++))) {
    try {
      await (await lease.control()).leave({ boot })
      if (manager.occupied === 0) return
      lease.renewSoon()
    } catch (error) {
      if (manager.occupied === 0) return
      if (manager.occupied < fewest) [fewest, patienceEnds] = [manager.occupied, clock.uptime() + patience]
      if (!hasCode(error, 'no_answer', 'unavailable') || clock.uptime() > patienceEnds) throw error
    }
  }
}
