import { KiB, MINUTE } from '../../src/common/limits.ts'
import type { SandboxId } from '../../src/identity/execution.ts'
import { Clients } from './clients.ts'
import { Cluster, type Conditions } from './cluster.ts'
import { type Fault, faultsOf } from './faults.ts'
import { currentStates } from './oracle/states.ts'
import { type Action, Owner, TENANT } from './owner.ts'
import type { World } from './world.ts'

const AT_REST = ['running', 'paused', 'lost', 'ended']

/** The parts that scenarios are made of. */
export class Story {
  readonly cluster: Cluster
  readonly clients: Clients
  readonly owner: Owner
  readonly faults: ReturnType<typeof faultsOf>

  constructor(
    readonly world: World,
    conditions: Partial<Conditions>,
  ) {
    const { random } = world
    this.cluster = new Cluster(world, {
      ...{
        workers: random.pick([2, 2, 3]),
        controllers: 1,
        waitsForOwners: false,
        leaseMs: 1500,
        virtualMachines: random.chance(0.35),
      },
      ...{ latency: random.span(1, 30), leaseLatency: random.span(1, 30) },
      ...{ slowestStep: random.span(10, 200), slowQueries: random.pick([0, 0.05, 0.3]) },
      ...{ failingSaves: 0, failingLaunches: 0, repeatedCalls: 0, ...conditions },
    })
    this.clients = new Clients(this.cluster)
    this.owner = new Owner(this.cluster, this.clients)
    this.faults = faultsOf(this.cluster, this.owner)
    world.note(JSON.stringify(this.cluster.conditions))
  }

  async begin(sandboxes: number): Promise<void> {
    const { controllers, machines, first } = this.cluster
    const hasJoined = ({ id }: (typeof machines)[number]) => controllers.some(({ control }) => control.joined.has(id))
    this.owner.apiKey = (await first.control.apiKeys.add('hash', { tenant: TENANT, scopes: ['sandboxes'] })).id
    await this.until('the workers join', () => machines.every(hasJoined) && controllers.every((it) => it.isReady))
    while (this.owner.callers.length < sandboxes) await this.owner.create()
  }

  /** Starts operations, lifecycle calls and faults close enough together to overlap, and waits for them all. */
  async bustle(rounds: number, actions: Action[], faults: Fault[] = []): Promise<void> {
    const { world, owner } = this
    const { random } = world
    const started: Promise<unknown>[] = []
    const soon = (start: () => Promise<unknown>) => started.push(world.sleep(random.span(1, 400)).then(start))
    for (let round = 0; round < rounds; round++) {
      const caller = random.pick(owner.callers)
      for (let n = 0; n < 2; n++) soon(() => this.#operate(caller))
      soon(() => owner.actions[random.pick(actions)](caller.sandbox))
      if (faults.length > 0 && random.chance(0.5)) soon(() => this.faults[random.pick(faults)](caller.sandbox))
      await world.sleep(random.span(10, 600))
    }
    await Promise.all(started)
    await this.clients.finished()
  }

  /** With the faults over, each sandbox must settle, still have its data, and go without a trace. */
  async end(): Promise<void> {
    const { cluster, clients, owner, world } = this
    const { machines, store, conditions, oracle } = cluster
    Object.assign(conditions, { failingSaves: 0, failingLaunches: 0, repeatedCalls: 0 })
    await clients.finished()
    await this.until('each sandbox settles', () => cluster.controllers.every((it) => it.isReady) && this.#isSettled())
    const { control } = cluster.first
    for (const { id } of machines) await control.fleet.setDraining(id, false)

    for (const caller of owner.callers) {
      const isGone = () => ['ended', 'lost'].includes(currentStates().get(caller.sandbox)?.phase.name ?? '')
      for (let tries = 0; !isGone() && !((await owner.connect(caller.sandbox)) && (await clients.read(caller))); ) {
        world.check(++tries < 20, 'everything comes to rest', `${caller.sandbox} does not answer`)
        await world.sleep(conditions.leaseMs / 3)
      }
    }

    await control.db.deleteFrom('templates').where('kind', '=', 'snapshot').execute()
    for (const [id, { phase }] of currentStates()) if (phase.name !== 'ended') await owner.kill(id as SandboxId)
    const undeleted = [...currentStates()].find(([, { phase }]) => phase.name !== 'ended')
    world.check(!undeleted, 'a sandbox can always be deleted', `${undeleted?.[0]}`)
    await control.snapshots.sweep().catch(() => {})
    const isClean = ({ residents, records }: (typeof machines)[number]) =>
      residents.size === 0 && [...records.values()].every(({ resident }) => !resident)
    await this.until('nothing is left', () => machines.every(isClean) && store.size === 0, 'nothing leaks')
    for (const { router, edge, control } of cluster.controllers) {
      world.check(router.isIdle, 'nothing leaks', `${edge.name} has operations left`)
      const isBusy = () => [...oracle.states.killed].some((id) => control.lifecycle.isBusy(id as SandboxId))
      await this.until(`${edge.name} is idle`, () => !isBusy(), 'nothing leaks')
    }
  }

  #isSettled(): boolean {
    const residents = this.cluster.machines.flatMap((machine) => [...machine.residents.values()])
    const isServed = (id: string, generation: number) =>
      residents.some(({ launch, isServing }) => launch.sandbox === id && launch.generation === generation && isServing)
    return [...currentStates()].every(
      ([id, { phase, generation }]) =>
        AT_REST.includes(phase.name) && (phase.name !== 'running' || isServed(id, generation)),
    )
  }

  #operate(caller: Owner['callers'][number]): Promise<unknown> {
    const { random } = this.world
    if (random.chance(0.25)) return this.clients.read(caller)
    if (random.chance(0.65)) return this.clients.write(caller)
    // Now and then the records are large enough to need acknowledgements and to run out of credit.
    const size = random.chance(0.2) ? 200 * KiB : 4
    return this.clients.exchange(caller, { count: random.pick([3, 8]), gapMs: random.span(10, 200), size })
  }

  async until(what: string, holds: () => boolean, rule = 'everything comes to rest'): Promise<void> {
    for (const deadline = this.world.now + MINUTE; !holds(); await this.world.sleep(50)) {
      this.world.check(this.world.now < deadline, rule, `it is not so that ${what}`)
    }
  }
}
