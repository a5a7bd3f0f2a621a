import type { Clock } from '../common/clock.ts'
import { BerthError, toBerthError } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { MiB } from '../common/limits.ts'
import type { SandboxId } from '../identity/execution.ts'
import type { SnapshotRef } from '../wire/cluster-calls.ts'
import type { Fleet } from './fleet.ts'
import { unreachable } from './lifecycle/driver.ts'
import type { Lifecycle } from './lifecycle/lifecycle.ts'
import { requireRoomForSnapshot } from './quotas.ts'
import { makeupOf, type Sandbox } from './store/sandboxes.ts'
import type { Database } from './store/schema.ts'
import { referTo, unreferenced, unreferencedImages } from './store/snapshot-references.ts'
import type { Template, TemplateSpec, Templates } from './templates.ts'

const FORKS_AT_ONCE = 4
const IDS_PER_QUERY = 500

async function inBatches<T>(all: T[], query: (batch: T[]) => Promise<T[]>): Promise<T[]> {
  const found: T[] = []
  for (let at = 0; at < all.length; at += IDS_PER_QUERY) found.push(...(await query(all.slice(at, at + IDS_PER_QUERY))))
  return found
}

/** Snapshots that leave their sandbox running, forks, and the removal of snapshots that nothing refers to. */
export class Snapshots {
  /** This replica's own holds, whose release met an outage. */
  readonly #unreleased = new Set<string>()

  constructor(
    private readonly db: Database,
    private readonly lifecycle: Lifecycle,
    private readonly templates: Templates,
    private readonly fleet: Fleet,
    private readonly clock: Clock,
    private readonly newId: () => string,
    private readonly owner: string,
  ) {}

  /** A name that the tenant has used before passes to the new snapshot. The old one keeps its ID. */
  async create(tenant: string, id: SandboxId, { name, memory }: { name?: string; memory: boolean }): Promise<Template> {
    const namesake = name && (await this.templates.entry(tenant, name))
    if (namesake && namesake.kind !== 'snapshot') {
      const whose = namesake.isPublic ? "the server's" : 'your'
      throw new BerthError('invalid_argument', `the name ${name} belongs to one of ${whose} templates`)
    }
    // This look only spares the work. The one that counts is in the transaction.
    await requireRoomForSnapshot(this.db, tenant)
    return this.whileHeld(id, memory, async ({ spec }, snapshot, hold) => {
      const template: TemplateSpec = { ...makeupOf(spec), snapshot }
      await this.db.transaction().execute(async (tx) => {
        // Two that are given one name at once take turns.
        if (name) await tx.updateTable('tenants').set({ id: tenant }).where('id', '=', tenant).execute()
        await requireRoomForSnapshot(tx, tenant)
        const templates = tx.updateTable('templates')
        const earlier = templates.where('tenant', '=', tenant).where('kind', '=', 'snapshot')
        if (name) await earlier.where('alias', '=', name).set({ alias: null }).execute()
        const { numUpdatedRows } = await templates
          .set({ kind: 'snapshot', alias: name, spec_json: JSON.stringify(template) })
          .where('id', '=', hold)
          .executeTakeFirst()
        if (!numUpdatedRows)
          throw new BerthError('unavailable', 'the snapshot was given up during an outage; try again')
      })
      return this.templates.get(tenant, hold)
    })
  }

  /** Each copy is a new sandbox, with a history of its own. */
  fork(id: SandboxId, count: number, lifeMs: number): Promise<(Sandbox | BerthError)[]> {
    return this.whileHeld(id, true, async ({ tenant, template, spec }, snapshot) => {
      const results: (Sandbox | BerthError)[] = []
      await inParallel(Array(count).keys(), FORKS_AT_ONCE, async (index) => {
        results[index] = await this.lifecycle.create({ tenant, template, spec, snapshot, lifeMs }).catch(toBerthError)
      })
      return results
    })
  }

  /** Those of replicas that have gone. If one has not, its call fails, and nothing refers to what was swept. */
  async releaseHolds(isAlive: (owner: string) => Promise<boolean>): Promise<void> {
    for (const hold of await this.db
      .selectFrom('templates')
      .select(['id', 'spec_json'])
      .where('kind', '=', 'hold')
      .execute()) {
      const owner = JSON.parse(hold.spec_json)
      if (owner === this.owner ? this.#unreleased.has(hold.id) : !(await isAlive(owner))) await this.#release(hold.id)
    }
  }

  /**
   * A snapshot's ID is in the database before its first byte is stored, and once nothing refers to it nothing can
   * again. So whatever the store lists first, and the database then does not know, is safe to remove.
   */
  async sweep(): Promise<void> {
    await this.#sweep('Snapshots', (ids) => unreferenced(this.db, ids))
  }

  /** As with snapshots: an image's hold is in the database before the store lists it. */
  async sweepImages(): Promise<void> {
    const worker = await this.fleet.anyLive()
    if (!worker) return
    const store = await this.fleet.call(worker)
    const unwanted = await inBatches(await store.listImages({}), (images) => unreferencedImages(this.db, images))
    for (const image of unwanted) await store.dropImage(image)
  }

  /** A sandbox that the database has forgotten can never be started again. */
  async sweepGenerations(): Promise<void> {
    await this.#sweep('Generations', async (ids) => {
      const known = await this.db.selectFrom('sandboxes').select('id').where('id', 'in', ids).execute()
      return [...new Set(ids).difference(new Set(known.map(({ id }) => id)))]
    })
  }

  async #sweep(what: 'Snapshots' | 'Generations', unwanted: (ids: string[]) => Promise<string[]>): Promise<void> {
    const worker = await this.fleet.anyLive()
    if (!worker) return
    const store = await this.fleet.call(worker)
    for (let page = await store[`list${what}`]({ after: '' }); page.length > 0; ) {
      const ids = await inBatches(page, unwanted)
      if (ids.length > 0) await store[`drop${what}`]({ ids: ids as SandboxId[] })
      page = await store[`list${what}`]({ after: page.at(-1) as string })
    }
  }

  async #release(hold: string): Promise<void> {
    await this.db.deleteFrom('templates').where('id', '=', hold).where('kind', '=', 'hold').execute()
    this.#unreleased.delete(hold)
  }

  /** Snapshots a sandbox, and keeps the sweep off that snapshot until `use` has given it other references. */
  async whileHeld<T>(
    id: SandboxId,
    memory: boolean,
    use: (sandbox: Sandbox, snapshot: SnapshotRef, hold: string) => Promise<T>,
  ): Promise<T> {
    return this.#withHold(async (hold) => {
      const [sandbox, snapshot] = await this.lifecycle.withTurn(id, async (sandbox) => {
        const resting = sandbox.state.phase.name === 'paused' ? sandbox.state.snapshot : undefined
        if (resting?.memory && !memory) {
          throw new BerthError('wrong_state', `sandbox ${id} is paused with its memory; connect to it first`)
        }
        await this.#hold(hold, sandbox, resting)
        return [sandbox, resting ?? (await this.#take(sandbox, hold, memory))] as const
      })
      return use(sandbox, snapshot, hold)
    })
  }

  /** The same for the image that a build has packed in a sandbox. */
  whileImageHeld<T>(id: SandboxId, use: (digest: string, size: number) => Promise<T>): Promise<T> {
    return this.#withHold(async (hold) => {
      const { digest, size } = await this.lifecycle.withTurn(id, async (sandbox) => {
        await this.#hold(hold, sandbox, undefined)
        const [{ generation }, maxBytes] = [sandbox.state, sandbox.spec.resources.diskMiB * MiB]
        return (await this.#workerOf(sandbox)).captureImage({ sandbox: id, generation, hold, maxBytes })
      })
      await this.db.updateTable('templates').set({ built_image: digest }).where('id', '=', hold).execute()
      return use(digest, size)
    })
  }

  async #withHold<T>(use: (hold: string) => Promise<T>): Promise<T> {
    const hold = this.newId()
    return use(hold).finally(() => this.#release(hold).catch(() => this.#unreleased.add(hold)))
  }

  /** Holds the sandbox's image, and the snapshot that it rests in, or else one to come under the hold's own ID. */
  #hold(hold: string, { id, tenant, spec }: Sandbox, resting: SnapshotRef | undefined): Promise<unknown> {
    const row = { id: hold, tenant, source: id, spec_json: JSON.stringify(this.owner) }
    return this.db.transaction().execute(async (tx) => {
      const { snapshot_id = hold, built_image } = await referTo(tx, spec, resting)
      await tx
        .insertInto('templates')
        .values({ ...row, kind: 'hold', snapshot_id, built_image, created_at: Math.round(this.clock.now()) })
        .execute()
    })
  }

  async #workerOf(sandbox: Sandbox) {
    const { phase, placement } = sandbox.state
    if (phase.name !== 'running') throw new BerthError('wrong_state', `sandbox ${sandbox.id} is ${phase.name}`)
    const worker = await this.fleet.get(placement.worker)
    if (!this.fleet.isLive(worker)) throw unreachable(sandbox)
    return this.fleet.call(worker)
  }

  async #take(sandbox: Sandbox, snapshot: string, memory: boolean): Promise<SnapshotRef> {
    const { generation, activation } = sandbox.state
    const service = await this.#workerOf(sandbox)
    const taken = service.checkpoint({ sandbox: sandbox.id, generation, activation, snapshot, memory, fence: false })
    // A virtual machine needs a new activation now. If that fails, its worker's next report brings another try.
    return taken.finally(() => this.lifecycle.mend(sandbox).catch(() => {}))
  }
}
