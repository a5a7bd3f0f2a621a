import type { Log } from '../../src/common/log.ts'
import { type ControlPlane, createControlPlane } from '../../src/control/control-plane.ts'
import { ownerName } from '../../src/control/replicas.ts'
import { generateSecrets, Signer } from '../../src/control/signer.ts'
import type { EdgeIdentity, WorkerId } from '../../src/identity/execution.ts'
import { Router } from '../../src/routing/router.ts'
import type { DialWorker } from '../../src/wire/link-pool.ts'
import { SharedDatabase } from './database.ts'
import { Machine, type Store } from './machine.ts'
import { Network } from './network.ts'
import { Oracle } from './oracle/oracle.ts'
import { Process, type World } from './world.ts'

/** What a run's cluster is like. Times are in milliseconds, and the last four are chances. */
export interface Conditions {
  workers: number
  virtualMachines: boolean
  controllers: number
  waitsForOwners: boolean
  leaseMs: number
  latency: number
  /** Of the links that carry renewals. */
  leaseLatency: number
  slowestStep: number
  slowQueries: number
  failingSaves: number
  failingLaunches: number
  repeatedCalls: number
}

/** One run of a control process. */
export interface Controller {
  process: Process
  edge: EdgeIdentity
  control: ControlPlane
  router: Router
  isReady: boolean
}

const RESOURCES = { cpus: 1, memoryMiB: 1, diskMiB: 1 }
const signer = new Signer(generateSecrets())

/** The real control planes, routers and workers, joined by simulated parts. */
export class Cluster {
  readonly store: Store = new Map()
  readonly network = new Network(this)
  readonly oracle: Oracle
  readonly machines: Machine[]
  readonly controllers: Controller[] = []
  /** While set, callers cannot be authorized, as if the table of keys were out of reach. */
  isAuthorityDown = false
  readonly #database: SharedDatabase
  #lastId = 0

  constructor(
    readonly world: World,
    readonly conditions: Conditions,
  ) {
    this.oracle = new Oracle(world, conditions.leaseMs)
    this.#database = new SharedDatabase((commit) => this.oracle.committed(commit))
    this.machines = Array.from({ length: conditions.workers }, (_, n) => new Machine(this, `w${n}` as WorkerId))
    for (let index = 0; index < conditions.controllers; index++) this.startController(index)
  }

  get first(): Controller {
    return this.controllers[0] as Controller
  }

  startController(index: number): void {
    const edge = { name: `edge${index}`, boot: (this.controllers[index]?.edge.boot ?? 0) + 1 }
    // Controllers agree on the time of day, by which they judge leases. Their timers drift.
    const process = new Process(this.world, edge.name, { rate: this.world.random.between(0.95, 1.05), skew: 0 })
    const dialWorker: DialWorker = ({ worker }) =>
      this.network.dialWorker({ process, edge }, this.machines.find(({ id }) => id === worker) as Machine)
    const parts = {
      ...{ edge, signer, dialWorker, clock: process, log: this.logOf(process), leaseMs: this.conditions.leaseMs },
      db: this.#database.connect(process, this.conditions.slowQueries),
      guestAuthority: { cert: '', certify: () => Promise.reject(new Error('no simulated sandbox has rules')) },
      newId: () => `n${++this.#lastId}`,
    }
    // Whether an owner is alive may be judged wrongly either way. Those who never wait race the most.
    const isOwner = (owner: string) => (other: Controller) => ownerName(other.edge) === owner
    const replicas = {
      isAlive: async (owner: string) =>
        this.conditions.waitsForOwners && Boolean(this.controllers.find(isOwner(owner))?.process.isAlive),
    }
    const control = createControlPlane({
      ...parts,
      replicas,
      keyring: { surpass: async () => {} },
      baseResources: RESOURCES,
      sweepMs: 2000,
    })
    const authorize = control.authority.authorize.bind(control.authority)
    control.authority.authorize = async (caller, scope) => {
      if (this.isAuthorityDown) throw new Error('the database is not answering')
      const authorization = await authorize(caller, scope)
      this.oracle.executions.authorized(authorization)
      return authorization
    }
    const controller = { process, edge, control, router: new Router(control, parts), isReady: false }
    this.controllers[index] = controller
    // Holds are judged truly: a wrong guess there fails the caller's snapshot, as it must.
    const { snapshots } = control
    const release = snapshots.releaseHolds.bind(snapshots)
    snapshots.releaseHolds = () =>
      release(async (owner) => Boolean(this.controllers.find(isOwner(owner))?.process.isAlive))
    control.caretaker.start()
    queueMicrotask(() => (controller.isReady = true))
  }

  logOf({ name }: Process): Log {
    const describe = (fields: object, message: string) =>
      `${name}: ${message} ${JSON.stringify(fields, (_, value) => (value instanceof Error ? value.message : value))}`
    const note = (fields: object, message: string) => this.world.note(describe(fields, message))
    return {
      debug() {},
      info: note,
      warn: note,
      error: (fields, message) => this.world.check(false, 'no error is logged', describe(fields, message)),
    }
  }
}

/** What a client of that controller gets: the outcome, or a broken connection if the controller dies first. */
export function through<T>({ process }: Controller, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const died = () => reject(controllerDied)
    process.onExit.add(died)
    work.then(resolve, reject).finally(() => process.onExit.delete(died))
  })
}

export const controllerDied = new Error('the controller died')
