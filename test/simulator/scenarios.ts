import { MINUTE, SECOND } from '../../src/common/limits.ts'
import type { Fault } from './faults.ts'
import { leaseEndOf } from './oracle/executions.ts'
import { currentStates } from './oracle/states.ts'
import type { Action } from './owner.ts'
import { Story } from './story.ts'
import { type Violation, World } from './world.ts'

/** Long enough that no delay short of a fault lets it lapse. */
const AMPLE_LEASE = 30 * SECOND

export const scenarios = {
  /** With moves alone, no call fails. */
  async moves(world: World) {
    const story = new Story(world, { leaseMs: AMPLE_LEASE })
    story.clients.excuse = 'nothing'
    story.owner.mayFail = false
    await story.begin(1)
    await story.bustle(5, ['move', 'moveTo'])
    await story.end()
  },

  /** Two controllers take operations from each other. The loser's call fails, but no operation on a guest does. */
  async handoffs(world: World) {
    const story = new Story(world, { leaseMs: AMPLE_LEASE, controllers: 2, repeatedCalls: 0.5 })
    story.clients.excuse = 'nothing'
    await story.begin(1)
    await story.bustle(6, ['move', 'moveTo', 'tend', 'connect'])
    await story.end()
  },

  /** Links, workers and bridges fail under moves. */
  async outages(world: World) {
    const story = new Story(world, { repeatedCalls: 0.3, failingSaves: world.random.pick([0, 0.4]) })
    await story.begin(1)
    const faults: Fault[] = ['cutLink', 'stallLinks', 'partition', 'stopWorker', 'restartWorker', 'killBridge']
    await story.bustle(6, ['move', 'moveTo'], ['stallLinks', ...faults])
    await story.end()
  },

  /** A virtual machine's transport is cut by snapshots and dead bridges, while calls come twice. */
  async redials(world: World) {
    const story = new Story(world, { virtualMachines: true, leaseMs: AMPLE_LEASE, repeatedCalls: 0.9 })
    await story.begin(1)
    await story.bustle(5, ['snapshot', 'move', 'tend'], ['killBridge'])
    await story.end()
  },

  /** Renewals and their answers take a good part of a lease, and calls overtake them. */
  async delays(world: World) {
    const story = new Story(world, { leaseLatency: 480, repeatedCalls: 0.7, failingSaves: world.random.pick([0, 0.5]) })
    await story.begin(1)
    await story.bustle(5, ['move', 'moveTo'])
    await story.end()
  },

  /** A link stalls until the edge has given it up and gone on over another, and then delivers what it held. */
  async stalls(world: World) {
    const { random } = world
    const story = new Story(world, {})
    await story.begin(1)
    const caller = random.pick(story.owner.callers)
    await story.clients.read(caller)
    const stall = story.faults.stallLinks(caller.sandbox, { isLong: true })
    for (let n = random.pick([1, 2, 4]); n > 0; n--) {
      if (random.chance(0.7)) void story.clients.write(caller)
      else void story.clients.exchange(caller, { count: 5, gapMs: 400, size: 4 })
      await world.sleep(random.between(0, 800))
    }
    await stall
    await story.end()
  },

  /** A lease lapses under a sandbox that has a snapshot to go back to. */
  async lapses(world: World) {
    const { random } = world
    const story = new Story(world, { slowQueries: random.pick([0, 0.6]) })
    await story.begin(1)
    const caller = random.pick(story.owner.callers)
    const { sandbox } = caller
    await story.bustle(1, ['move'])
    void story.clients.exchange(caller, { count: 5, gapMs: 500, size: 4 })
    await world.sleep(random.span(1, 100))
    const fault = story.faults[random.pick(['partition', 'stopWorker', 'restartWorker', 'restartController'] as const)]
    await Promise.all([fault(sandbox, { isLong: true }), story.bustle(2, ['recover', 'tend', 'move'])])
    await story.end()
  },

  /** A timeout falls due while the control plane is down, and so while its guest is frozen. */
  async timeouts(world: World) {
    const story = new Story(world, { slowQueries: 0.9 })
    const { cluster, owner } = story
    await story.begin(0)
    await owner.create('kill')
    const { sandbox } = world.random.pick(owner.callers)
    const { endsAt, state } = await cluster.first.control.lifecycle.setLife(sandbox, cluster.conditions.leaseMs * 1.1)
    await story.faults.restartController(sandbox, { isLong: true })
    const frozenMs = cluster.first.process.now() - leaseEndOf(state.placement.worker)
    await story.until('it times out', () => currentStates().get(sandbox)?.phase.name === 'ended')
    world.check(cluster.first.process.now() >= endsAt + frozenMs, 'no timeout comes early', 'frozen time was counted')
    await story.end()
  },

  /** Anything at all. Each run draws a few kinds of call and fault, so that those few meet often. */
  async storms(world: World) {
    const { random } = world
    const sometimes = (chance: number) => random.pick([0, 0, chance])
    const story = new Story(world, {
      ...{ controllers: random.pick([1, 1, 2]), waitsForOwners: random.chance(0.5), repeatedCalls: sometimes(0.4) },
      ...{ failingSaves: sometimes(0.3), failingLaunches: sometimes(0.25) },
    })
    const some = <T>(kinds: T[], count: number) => Array.from({ length: count }, () => random.pick(kinds))
    await story.begin(random.pick([1, 1, 2]))
    const actions = some(Object.keys(story.owner.actions) as Action[], 5)
    await story.bustle(7, ['move', ...actions], some(Object.keys(story.faults) as Fault[], 3))
    await story.end()
  },

  /** Snapshots are taken, used and removed under an eager sweep. */
  async sweeps(world: World) {
    const story = new Story(world, { leaseMs: AMPLE_LEASE, slowQueries: 0.5 })
    await story.begin(1)
    await story.owner.actions.snapshot(world.random.pick(story.owner.callers).sandbox)
    const sweeper = story.bustle(4, ['sweep'])
    await story.bustle(6, ['snapshot', 'snapshot', 'removeSnapshot', 'removeSnapshot', 'fork', 'pause', 'move', 'kill'])
    await sweeper
    await story.end()
  },

  /** A stream outlives several capabilities and moves. Either its key expires or is revoked, or it must run to its end. */
  async revocations(world: World) {
    const { random } = world
    const story = new Story(world, { leaseMs: AMPLE_LEASE })
    const { cluster, clients, owner } = story
    const [revokes, hasOutage] = [random.chance(0.6), random.chance(0.5)]
    clients.excuse = revokes ? 'a revoked key' : 'nothing'
    await story.begin(1)
    const caller = random.pick(owner.callers)
    let deadline = Infinity
    const stream = clients.exchange(caller, { count: 40, gapMs: 5 * SECOND, size: 4 }, () =>
      world.check(world.now <= deadline, "a revoked key's streams end in time", `${world.now - deadline} ms late`),
    )
    for (let n = random.pick([0, 1, 3]); n > 0; n--) {
      world.after(random.between(0, 140 * SECOND), () => void owner.actions.move(caller.sandbox))
    }
    await world.sleep(random.between(0, 20 * SECOND))
    cluster.isAuthorityDown = hasOutage
    if (revokes) {
      const { control, process } = cluster.first
      const expiry = control.db.updateTable('api_keys').set({ expires_at: Math.floor(process.now()) })
      await (random.chance(0.5) ? control.apiKeys.revoke(owner.apiKey) : expiry.execute())
      // When the edge cannot learn of it, the worker ends the stream, by its own clock and its next look at that.
      const lag = Math.max(0, ...cluster.machines.map(({ drift }) => -drift.skew)) + 2 * SECOND
      deadline = world.now + 135 * SECOND + (hasOutage ? lag : 0)
      owner.callers.length = 0
    }
    await world.sleep(revokes ? 165 * SECOND : 140 * SECOND)
    cluster.isAuthorityDown = false
    await stream
    await story.end()
  },
}

export type Scenario = keyof typeof scenarios

export interface Run {
  trace: string[]
  violation: Violation | undefined
}

export async function simulate(scenario: Scenario, seed: number): Promise<Run> {
  const world = new World(seed)
  await world.run(() => scenarios[scenario](world), 6 * MINUTE)
  return world
}
