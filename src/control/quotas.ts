import type { Selectable } from 'kysely'
import { BerthError } from '../common/errors.ts'
import type { Database, Schema } from './store/schema.ts'

const RUNNING = ['starting', 'activating', 'running', 'saving']

/** What is counted, with the column that limits it and what to do at that limit. */
const counted = {
  runningSandboxes: { column: 'max_running', noun: 'running sandboxes', advice: 'pause or kill one' },
  sandboxes: { column: 'max_sandboxes', noun: 'sandboxes', advice: 'kill one, running or paused' },
  snapshots: { column: 'max_snapshots', noun: 'snapshots', advice: 'delete one' },
} as const

type Counted = keyof typeof counted
/** Null is no limit. */
type Quotas = Record<Counted | 'requestsPerSecond', number | null>

const quotasOf = (row: Selectable<Schema['tenants']>): Quotas => ({
  runningSandboxes: row.max_running,
  sandboxes: row.max_sandboxes,
  snapshots: row.max_snapshots,
  requestsPerSecond: row.requests_per_second,
})

/** Each query reads an index of that tenant's rows alone. */
export function usageQuery(db: Database, tenant: string, what: Counted, apartFrom?: string) {
  if (what === 'snapshots') {
    const snapshots = db.selectFrom('templates').where('tenant', '=', tenant).where('kind', '=', 'snapshot')
    return snapshots.select(db.fn.countAll().as('used'))
  }
  const phases = what === 'sandboxes' ? [...RUNNING, 'paused', 'lost'] : RUNNING
  const own = db.selectFrom('sandboxes').where('tenant', '=', tenant).where('phase', 'in', phases)
  return (apartFrom ? own.where('id', '!=', apartFrom) : own).select(db.fn.countAll().as('used'))
}

const usage = async (...query: Parameters<typeof usageQuery>) =>
  Number((await usageQuery(...query).executeTakeFirstOrThrow()).used)

/**
 * Locks the tenant's row if it has any of these quotas, and returns the check that there is room for one more under
 * each. Call it before the transaction takes any other lock. The count is a statement of its own, after the lock,
 * so that at READ COMMITTED it sees whatever the lock's last holder added.
 */
export async function lockQuotas(tx: Database, tenant: string, kinds: Counted[]) {
  const row = await tx
    .updateTable('tenants')
    .set((to) => ({ created_at: to.ref('created_at') }))
    .where('id', '=', tenant)
    .where((is) => is.or(kinds.map((what) => is(counted[what].column, 'is not', null))))
    .returningAll()
    .executeTakeFirst()
  return async (apartFrom?: string): Promise<void> => {
    for (const what of kinds) {
      const { column, noun, advice } = counted[what]
      const most = row?.[column] ?? null
      if (most !== null && (await usage(tx, tenant, what, apartFrom)) >= most) {
        throw new BerthError('quota_exceeded', `tenant ${tenant} has reached its quota of ${noun}, ${most}; ${advice}`)
      }
    }
  }
}

/** A sandbox that another controller has just resumed must not count against itself. */
export const requireRoomToResume = async (tx: Database, { tenant, id }: { tenant: string; id: string }) =>
  (await lockQuotas(tx, tenant, ['runningSandboxes']))(id)

export const requireRoomForSnapshot = async (tx: Database, tenant: string) =>
  (await lockQuotas(tx, tenant, ['snapshots']))()

export async function listTenants(db: Database) {
  const rows = await db.selectFrom('tenants').selectAll().orderBy('id').execute()
  return rows.map((row) => ({ id: row.id, quotas: quotasOf(row) }))
}

export async function describeTenant(db: Database, id: string) {
  const row = await db.selectFrom('tenants').selectAll().where('id', '=', id).executeTakeFirst()
  if (!row) throw new BerthError('not_found', `there is no tenant named ${JSON.stringify(id)}; its first key makes it`)
  return {
    id,
    quotas: quotasOf(row),
    usage: {
      runningSandboxes: await usage(db, id, 'runningSandboxes'),
      sandboxes: await usage(db, id, 'sandboxes'),
      snapshots: await usage(db, id, 'snapshots'),
    },
  }
}

/** Changes those that are given. A quota below what the tenant has ends nothing, and only refuses more. */
export async function setQuotas(db: Database, id: string, changes: Partial<Quotas>): Promise<void> {
  if (Object.keys(changes).length === 0) return
  await db
    .updateTable('tenants')
    .set({
      max_running: changes.runningSandboxes,
      max_sandboxes: changes.sandboxes,
      max_snapshots: changes.snapshots,
      requests_per_second: changes.requestsPerSecond,
    })
    .where('id', '=', id)
    .execute()
}
