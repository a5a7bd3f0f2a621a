import { createHash } from 'node:crypto'
import { limits } from '../common/limits.ts'
import { referTo } from '../control/store/snapshot-references.ts'
import type { TemplateSpec } from '../control/templates.ts'
import { requireRoom } from './allowance.ts'
import type { BuildParts } from './parts.ts'

/** Where a build stands: what a sandbox can be made from, and the key from which the next step's is made. */
export interface Layer {
  key: string
  spec: TemplateSpec
}

/** A snapshot's ID or an image's digest, and the bytes that it has added to the store. */
export interface Product {
  id: string
  size: number
}

export const keyOf = (...inputs: unknown[]) => createHash('sha256').update(JSON.stringify(inputs)).digest('hex')

/** One tenant's cache of steps. A step that runs again gets a new ID, so nothing that followed the old one matches. */
export class Layers {
  constructor(
    private readonly parts: BuildParts,
    private readonly tenant: string,
  ) {}

  async find(key: string): Promise<Layer | undefined> {
    const { db } = this.parts.control
    const newest = db
      .selectFrom('templates')
      .select('id')
      .where('source', '=', key)
      .where('tenant', '=', this.tenant)
      .where('kind', '=', 'layer')
      .orderBy('created_at', 'desc')
      .limit(1)
    const used = db.updateTable('templates').set({ created_at: Math.round(this.parts.clock.now()) })
    const row = await used.where('id', 'in', newest).returning(['id', 'spec_json']).executeTakeFirst()
    return row && { key: row.id, spec: JSON.parse(row.spec_json) }
  }

  /** Fails, and keeps nothing, if the tenant has no room for what the step has made. */
  async add(key: string, spec: TemplateSpec, product: Product): Promise<Layer> {
    const { control, clock, newId } = this.parts
    const row = { id: newId(), tenant: this.tenant, source: key, spec_json: JSON.stringify(spec) }
    await control.db.transaction().execute(async (tx) => {
      const references = await referTo(tx, spec, spec.snapshot)
      await tx
        .insertInto('templates')
        .values({ ...row, ...references, kind: 'layer', created_at: Math.round(clock.now()) })
        .execute()
      await tx
        .insertInto('build_products')
        .values({ ...product, tenant: this.tenant })
        .execute()
    })
    await requireRoom(this.parts, this.tenant, row.id).catch(async (error) => {
      await control.db.deleteFrom('templates').where('id', '=', row.id).execute()
      throw error
    })
    return { key: row.id, spec }
  }

  async clear(): Promise<void> {
    const { db } = this.parts.control
    await db.deleteFrom('templates').where('tenant', '=', this.tenant).where('kind', '=', 'layer').execute()
  }
}

export async function forgetOldLayers({ control, clock }: BuildParts): Promise<void> {
  const cutoff = Math.round(clock.now() - limits.buildCacheKept)
  await control.db.deleteFrom('templates').where('kind', '=', 'layer').where('created_at', '<', cutoff).execute()
}
