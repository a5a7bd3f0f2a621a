import { sleep } from '../../src/common/clock.ts'
import { BerthError } from '../../src/common/errors.ts'
import type { EdgeIdentity, SandboxId, WorkerId } from '../../src/identity/execution.ts'
import { pageOf } from '../../src/storage/blobs.ts'
import type { Resident as Generation, Launch } from '../../src/wire/cluster-calls.ts'
import type { Link } from '../../src/wire/link.ts'
import type { Host } from '../../src/worker/host.ts'
import type { RuntimeRecord } from '../../src/worker/records.ts'
import { startWorker } from '../../src/worker/worker.ts'
import type { Cluster, Conditions } from './cluster.ts'
import { Resident } from './guest.ts'
import { type Image, Memory } from './memory.ts'
import type { Oracle } from './oracle/oracle.ts'
import { type Drift, Process, type World } from './world.ts'

/** Snapshots by ID: a memory image, a disk, or nothing yet. */
export type Store = Map<string, Image | string[] | undefined>

const SLOTS = 6
const keyOf = ({ sandbox, generation }: Generation) => `${sandbox}.${generation}`

/** A worker's machine: its clocks, its records and its guests, which all outlive the real worker that runs on it. */
export class Machine {
  readonly world: World
  readonly oracle: Oracle
  readonly store: Store
  readonly conditions: Conditions
  readonly drift: Drift
  readonly records = new Map<SandboxId, RuntimeRecord>()
  readonly residents = new Map<string, Resident>()
  worker: Process
  boot = 0
  accept: ((link: Link, edge: EdgeIdentity) => void) | undefined
  /** Until when it cannot reach the control plane, and until when it cannot be reached. */
  readonly partitioned = { outward: 0, inward: 0 }

  constructor(
    private readonly cluster: Cluster,
    readonly id: WorkerId,
  ) {
    this.world = cluster.world
    this.oracle = cluster.oracle
    this.store = cluster.store
    this.conditions = cluster.conditions
    const { random } = this.world
    // Within a lease's margin of a sixth, and a capability's skew of 15 s.
    this.drift = { rate: random.between(0.87, 1.13), skew: random.between(-14_000, 14_000) }
    this.worker = this.start()
  }

  start(): Process {
    const worker = new Process(this.world, this.id, this.drift)
    this.worker = worker
    worker.onExit.add(() => {
      this.accept = undefined
    })
    void startWorker({
      placement: { worker: this.id, boot: ++this.boot, substrate: 'direct' },
      ...{ slots: SLOTS, clock: worker, log: this.cluster.logOf(worker), host: this.#hostOf(worker) },
      premises: { home: this.id, store: 'store', baseImage: '0'.repeat(64) },
      // These guard against an older database, and would hide the breaking of guards that need none.
      generations: { mark: async () => {}, highest: async () => 0, list: async () => [], drop: async () => {} },
      builds: { images: { list: async () => [] } } as never,
      closed: { ownAddresses: () => [], setCluster() {} },
      records: {
        load: () => [...this.records.values()],
        put: (record) => {
          const isFull = record.resident && this.world.random.chance(this.conditions.failingSaves / 2)
          if (isFull) throw new BerthError('disk_full', 'the disk is full')
          this.records.set(record.sandbox, record)
        },
        remove: (sandbox) => void this.records.delete(sandbox),
      },
      snapshots: {
        list: async (page = {}) => pageOf([...this.store.keys()], page),
        drop: async (id) => {
          this.oracle.states.swept(id)
          this.store.delete(id)
        },
      },
      listen: async (accept) => {
        this.accept = accept
        return this.id
      },
      dialControl: () => this.cluster.network.dialControl(this),
    })
    return worker
  }

  #hostOf(worker: Process): Host {
    const work = () => sleep(worker, this.world.random.span(2, this.conditions.slowestStep))
    return {
      offer: { runtimes: ['model'], cpuFeatures: [] },
      start: async (launch) => {
        await work()
        const resident = await this.#launch(launch)
        await work()
        if (this.world.random.chance(this.conditions.failingLaunches)) {
          throw new BerthError('unavailable', 'the runtime did not start')
        }
        return resident.guestOf(worker)
      },
      adopt: async (wanted) => {
        await work()
        for (const key of this.residents.keys()) if (!wanted.map(keyOf).includes(key)) this.#remove(key)
        return new Map([...this.residents.values()].map((found) => [found.launch.sandbox, found.guestOf(worker)]))
      },
      destroy: async (generation) => {
        if (!this.residents.has(keyOf(generation))) return
        await work()
        this.#remove(keyOf(generation))
      },
    }
  }

  async #launch(launch: Launch): Promise<Resident> {
    const content = launch.snapshot && this.store.get(launch.snapshot.id)
    if (launch.snapshot && !content) throw new BerthError('snapshot_unusable', 'its manifest is missing')
    const [disk, image] = Array.isArray(content) ? [content] : [undefined, content]
    const resident = new Resident(
      this,
      launch,
      image ? await Memory.restore(image) : new Memory(),
      disk,
      this.conditions.virtualMachines,
    )
    this.residents.set(keyOf(launch), resident)
    this.oracle.executions.launched(resident)
    return resident
  }

  #remove(key: string): void {
    this.residents.get(key)?.kill()
    this.residents.delete(key)
  }
}
