import type { Selectable } from 'kysely'
import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import type { Placement, WorkerId } from '../identity/execution.ts'
import {
  type Needs,
  type Offer,
  type Renewal,
  type Resident,
  shortfall,
  type WorkerService,
  workerCalls,
} from '../wire/cluster-calls.ts'
import { client } from '../wire/contract.ts'
import { type DialWorker, LinkPool } from '../wire/link-pool.ts'
import { Rpc } from '../wire/rpc.ts'
import { traced } from '../wire/tracing.ts'
import type { Database, Schema } from './store/schema.ts'

export interface Worker {
  id: WorkerId
  placement: Placement
  address: string
  offer: Offer
  slots: number
  draining: boolean
  /** By this clock. The worker's own reckoning ends earlier, as it counts from when it asked. */
  leaseEnds: number
}

export interface Wish {
  prefer?: WorkerId
  avoid?: WorkerId[]
  needs?: Needs
}

const fromRow = (row: Selectable<Schema['workers']>): Worker => ({
  id: row.id as WorkerId,
  placement: JSON.parse(row.placement_json),
  address: row.address,
  offer: JSON.parse(row.offer_json),
  slots: row.slots,
  draining: row.draining === 1,
  leaseEnds: row.lease_ends,
})

/** Allows for a worker's clock running slow, and for the time that a freeze takes. */
const MARGIN_OF_LEASE = 1 / 6

/** The workers: their leases, their room, and calls to them. */
export class Fleet {
  readonly #links: LinkPool<{ service: WorkerService; closed(reason: Error): void }>

  constructor(
    private readonly db: Database,
    private readonly clock: Clock,
    readonly leaseMs: number,
    dial: DialWorker,
  ) {
    this.#links = new LinkPool(dial, (link) => {
      const rpc = new Rpc(link)
      link.onFrame = (frame) => void rpc.receive(frame)
      return { service: client(workerCalls, traced(rpc.call)), closed: (reason) => rpc.close(reason) }
    })
  }

  async find(id: string, db = this.db): Promise<Worker | undefined> {
    const row = await db.selectFrom('workers').selectAll().where('id', '=', id).executeTakeFirst()
    return row && fromRow(row)
  }

  async get(id: string, db = this.db): Promise<Worker> {
    const worker = await this.find(id, db)
    if (!worker) throw new BerthError('not_found', `there is no worker named ${JSON.stringify(id)}`)
    return worker
  }

  async list(db = this.db): Promise<(Worker & { sandboxes: number })[]> {
    const rows = await db
      .selectFrom('workers')
      .selectAll()
      .select((from) =>
        from
          .selectFrom('sandboxes')
          .whereRef('worker', '=', 'workers.id')
          .select(from.fn.countAll().as('n'))
          .as('held'),
      )
      .orderBy('id')
      .execute()
    return rows.map((row) => ({ ...fromRow(row), sandboxes: Number(row.held) }))
  }

  isLive(worker: Worker): boolean {
    return this.clock.now() < worker.leaseEnds
  }

  /** From then on none of its guests can be serving, whatever has become of it. */
  fencedAt(worker: Worker): number {
    return worker.leaseEnds + this.leaseMs * MARGIN_OF_LEASE
  }

  /** The preferred worker if it has room, as it holds the data; otherwise the one with most room. */
  async choose(wish: Wish, db = this.db): Promise<Placement | undefined> {
    const room = (worker: Worker & { sandboxes: number }) => worker.slots - worker.sandboxes
    const suits = ({ id, offer }: Worker) => !wish.avoid?.includes(id) && !(wish.needs && shortfall(offer, wish.needs))
    const able = (await this.list(db)).filter(
      (worker) => this.isLive(worker) && !worker.draining && room(worker) > 0 && suits(worker),
    )
    return (able.find(({ id }) => id === wish.prefer) ?? able.sort((a, b) => room(b) - room(a))[0])?.placement
  }

  /** What is lacking, if there are live workers and none of them has all that is needed, however much room. */
  async unmet({ needs, avoid }: Wish, db = this.db): Promise<string | undefined> {
    const live = (await this.list(db)).filter((worker) => this.isLive(worker) && !avoid?.includes(worker.id))
    const lacks = live.map(({ offer }) => needs && shortfall(offer, needs))
    return lacks.every(Boolean) ? lacks[0] : undefined
  }

  async setDraining(id: WorkerId, draining: boolean): Promise<void> {
    await this.db
      .updateTable('workers')
      .set({ draining: Number(draining) })
      .where('id', '=', id)
      .execute()
  }

  async call(worker: Worker): Promise<WorkerService> {
    return (await this.#links.get({ worker: worker.id, address: worker.address })).service
  }

  /**
   * Extends the lease and reads what it covers, in one transaction. So a rollback either comes first and is left
   * out of the answer, or comes after and sees a live lease.
   */
  renew({ placement, address, offer, slots, machine }: Renewal) {
    const { worker: id, boot } = placement
    return this.db.transaction().execute(async (tx) => {
      const known = await this.find(id, tx)
      const now = this.clock.now()
      if (known && boot < known.placement.boot) throw new BerthError('wrong_state', `a later start of ${id} has joined`)
      if (known && now > known.leaseEnds) {
        // Its guests were frozen, and that time does not count against their timeouts.
        await tx
          .updateTable('sandboxes')
          .set((to) => ({ ends_at: to('ends_at', '+', Math.round(now - known.leaseEnds)) }))
          .where('worker', '=', id)
          .execute()
      }
      const row = {
        id,
        boot,
        address,
        offer_json: JSON.stringify(offer),
        slots,
        machine_json: JSON.stringify(machine.addresses),
        placement_json: JSON.stringify(placement),
        lease_ends: Math.ceil(Math.max(known?.leaseEnds ?? 0, now + this.leaseMs)),
        draining: Number(known?.draining === true && boot === known.placement.boot),
      }
      await tx
        .insertInto('workers')
        .values(row)
        .onConflict((conflict) => conflict.column('id').doUpdateSet(row))
        .execute()
      const placed = await tx
        .selectFrom('sandboxes')
        .select(['id as sandbox', 'generation', 'boot'])
        .where('worker', '=', id)
        .execute()
      return placed as (Resident & { boot: number })[]
    })
  }
}
