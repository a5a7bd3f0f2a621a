import type { ExpressionBuilder, Selectable } from 'kysely'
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
  home: string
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
  home: row.home,
  leaseEnds: row.lease_ends,
})

const heldBy = (from: ExpressionBuilder<Schema, 'workers'>) =>
  from.selectFrom('sandboxes').whereRef('worker', '=', 'workers.id').select(from.fn.countAll().as('n')).as('held')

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

  /** Counts every sandbox, so it is for operators, and not for placement. */
  async list(): Promise<(Worker & { sandboxes: number })[]> {
    const rows = await this.db.selectFrom('workers').selectAll().select(heldBy).orderBy('id').execute()
    return rows.map((row) => ({ ...fromRow(row), sandboxes: Number(row.held) }))
  }

  async anyLive(): Promise<Worker | undefined> {
    const row = await this.#live(this.db).selectAll().orderBy('lease_ends', 'desc').limit(1).executeTakeFirst()
    return row && fromRow(row)
  }

  /** Holds off its renewals until the transaction ends. An update that changes nothing does that in both databases. */
  async lock(id: WorkerId, tx: Database): Promise<Worker | undefined> {
    const row = await tx.updateTable('workers').set({ id }).where('id', '=', id).returningAll().executeTakeFirst()
    return row && fromRow(row)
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
    const worker = await this.findRoom(wish, db)
    if (!worker) return undefined
    await db
      .updateTable('workers')
      .set((to) => ({ room: to('room', '-', 1) }))
      .where('id', '=', worker.id)
      .execute()
    return worker.placement
  }

  /** Counts the sandboxes of only as many workers as it has to look at, which is usually one. */
  async findRoom({ prefer, avoid = [], needs }: Wish, db = this.db): Promise<Worker | undefined> {
    const open = this.#live(db)
      .selectAll()
      .select(heldBy)
      .where('draining', '=', 0)
      .$if(avoid.length > 0, (query) => query.where('id', 'not in', avoid))
    const suitable = (rows: Awaited<ReturnType<typeof open.execute>>) =>
      rows
        .filter(({ held, slots }) => Number(held) < slots)
        .map(fromRow)
        .find(({ offer }) => !needs || !shortfall(offer, needs))
    const preferred = prefer && suitable(await open.where('id', '=', prefer).execute())
    if (preferred) return preferred
    for (let count = 1; ; count *= 8) {
      const rows = await open.orderBy('room', 'desc').orderBy('id').limit(count).execute()
      const found = suitable(rows)
      if (found || rows.length < count) return found
    }
  }

  /** What is lacking, if there are live workers and none of them has all that is needed, however much room. */
  async unmet({ needs, avoid }: Wish, db = this.db): Promise<string | undefined> {
    if (!needs) return undefined
    const live = await this.#live(db).select(['id', 'offer_json']).execute()
    const lacks = live
      .filter(({ id }) => !avoid?.includes(id as WorkerId))
      .map((row) => shortfall(JSON.parse(row.offer_json), needs))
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
  renew(
    { placement, address, offer, slots, machine, premises, keyVersions }: Renewal,
    onJoin?: (tx: Database) => Promise<void>,
  ) {
    const { worker: id, boot } = placement
    return this.db.transaction().execute(async (tx) => {
      const known = await this.lock(id, tx)
      const now = this.clock.now()
      if (known && boot < known.placement.boot) throw new BerthError('wrong_state', `a later start of ${id} has joined`)
      const placed = await tx
        .selectFrom('sandboxes')
        .select(['id as sandbox', 'generation', 'activation', 'boot'])
        .where('worker', '=', id)
        .execute()
      // A namesake elsewhere would report them dead while they may still be serving.
      if (known && known.home !== premises.home && placed.length > 0 && now <= this.fencedAt(known)) {
        throw new BerthError('unavailable', `another worker named ${id} still holds sandboxes, until its lease lapses`)
      }
      if (boot !== known?.placement.boot) await onJoin?.(tx)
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
        home: premises.home,
        room: slots - placed.length,
        key_version: keyVersions.oldest,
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
      return placed as (Resident & { activation: number; boot: number })[]
    })
  }

  #live(db: Database) {
    return db.selectFrom('workers').where('lease_ends', '>', Math.floor(this.clock.now()))
  }
}
