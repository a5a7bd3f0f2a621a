import { createHash } from 'node:crypto'
import type { Selectable } from 'kysely'
import type { SandboxId } from '../../identity/execution.ts'
import type { Resources } from '../../wire/cluster-calls.ts'
import { isOnWorker, type Phase, type State } from '../lifecycle/machine.ts'
import { insertEvents, type TimelineEvent } from './events.ts'
import type { Database, Schema } from './schema.ts'

export interface PortSettings {
  isPrivate: boolean
  /** The ports whose servers speak TLS. */
  https: number[]
  /** What their servers see as Host. */
  maskHost?: string
}

/** How a template's start command is run, as a user and in a folder. */
export interface Start {
  command?: string
  ready: string
  user: string
  workdir: string
}

/** What a sandbox takes from its template, and passes on to its snapshots. */
export interface Makeup {
  image: string
  /** A build made the image, which goes once nothing refers to it. */
  isBuilt?: boolean
  resources: Resources
  env: Record<string, string>
  /** These need the traffic token even where the other ports are public. */
  guardedPorts?: number[]
  /** What its image makes the default, for a build that starts from it. */
  defaults?: { user: string; workdir: string }
  /** Run again whenever it boots from a disk alone. */
  start?: Start
}

export const makeupOf = ({ image, isBuilt, resources, env, guardedPorts, defaults, start }: Makeup): Makeup => ({
  image,
  isBuilt,
  resources,
  env,
  guardedPorts,
  defaults,
  start,
})

export const builtImageOf = ({ image, isBuilt }: Makeup) => (isBuilt ? image : null)

/** What was asked for at creation. */
export interface SandboxSpec extends Makeup {
  alias?: string
  metadata: Record<string, string>
  onTimeout: 'kill' | 'pause' | 'pause-disk'
  autoResume: boolean
  ports?: PortSettings
  /** Encrypted, as rules hold credentials. It can be replaced later. */
  sealedEgress?: string
  /** The port of a registry on its worker. Only a build's pull has one, and its tenant can do nothing but kill it. */
  hostPort?: number
}

export interface Sandbox {
  id: SandboxId
  tenant: string
  template: string
  spec: SandboxSpec
  state: State
  epoch: number
  owner: string
  startedAt: number
  endsAt: number
}

interface SandboxFilter {
  phases: Phase['name'][]
  metadata: Record<string, string>
  template?: string
  startedAfter?: number
  order: 'asc' | 'desc'
  after?: { at: number; id: string }
  limit: number
}

const fromRow = (row: Selectable<Schema['sandboxes']>): Sandbox => ({
  id: row.id as SandboxId,
  tenant: row.tenant,
  template: row.template,
  spec: JSON.parse(row.spec_json),
  state: JSON.parse(row.state_json),
  epoch: row.epoch,
  owner: row.owner,
  startedAt: row.started_at,
  endsAt: row.ends_at,
})

const labelDigests = (metadata: Record<string, string>) =>
  Object.entries(metadata).map((pair) => createHash('sha256').update(JSON.stringify(pair)).digest('base64'))

function stateColumns(state: State) {
  const placement = isOnWorker(state.phase) ? state.placement : undefined
  return {
    state_json: JSON.stringify(state),
    phase: state.phase.name,
    worker: placement?.worker ?? null,
    boot: placement?.boot ?? null,
    generation: state.generation,
    activation: state.activation,
    snapshot_id: state.snapshot?.id ?? null,
    pending_snapshot_id: state.phase.name === 'saving' ? state.phase.snapshot : null,
  }
}

export async function findSandbox(db: Database, id: string): Promise<Sandbox | undefined> {
  const row = await db.selectFrom('sandboxes').selectAll().where('id', '=', id).executeTakeFirst()
  return row && fromRow(row)
}

export async function findByIdempotencyKey(db: Database, tenant: string, key: string): Promise<Sandbox | undefined> {
  const query = db.selectFrom('sandboxes').selectAll().where('tenant', '=', tenant).where('idempotency_key', '=', key)
  const row = await query.executeTakeFirst()
  return row && fromRow(row)
}

/** False if another replica has just taken that idempotency key. */
export async function insertSandbox(
  db: Database,
  sandbox: Sandbox,
  idempotencyKey: string | undefined,
): Promise<boolean> {
  const { id, tenant, template, spec, epoch, owner } = sandbox
  const times = { started_at: sandbox.startedAt, ends_at: sandbox.endsAt }
  const row = { id, tenant, template, epoch, owner, idempotency_key: idempotencyKey, spec_json: JSON.stringify(spec) }
  const { numInsertedOrUpdatedRows } = await db
    .insertInto('sandboxes')
    .values({ ...row, ...times, ...stateColumns(sandbox.state), built_image: builtImageOf(spec) })
    .onConflict((conflict) => conflict.doNothing())
    .executeTakeFirst()
  if (!numInsertedOrUpdatedRows) return false
  const labels = labelDigests(spec.metadata).map((digest) => ({ sandbox: id, digest }))
  if (labels.length > 0) await db.insertInto('labels').values(labels).execute()
  return true
}

export async function replaceSpec(db: Database, id: SandboxId, spec: SandboxSpec): Promise<void> {
  await db
    .updateTable('sandboxes')
    .set({ spec_json: JSON.stringify(spec) })
    .where('id', '=', id)
    .execute()
}

/** Compare-and-swap on the epoch. Undefined if someone else has changed the sandbox since it was read. */
export async function swapState(
  db: Database,
  before: Sandbox,
  change: { state: State; owner: string; endsAt?: number; event?: TimelineEvent },
): Promise<Sandbox | undefined> {
  const { state, owner, endsAt, event } = change
  // An ended sandbox is kept only for its timeline, so its variables, which may be secrets, go now.
  const erased = state.phase.name === 'ended' && {
    idempotency_key: null,
    spec_json: JSON.stringify({ ...before.spec, env: {}, sealedEgress: undefined }),
  }
  const row = await db
    .updateTable('sandboxes')
    .set({ ...stateColumns(state), ...erased, epoch: before.epoch + 1, owner, ends_at: endsAt })
    .where('id', '=', before.id)
    .where('epoch', '=', before.epoch)
    .returningAll()
    .executeTakeFirst()
  if (row && event) await insertEvents(db, before.id, [event])
  return row && fromRow(row)
}

export async function listSandboxes(db: Database, tenant: string, filter: SandboxFilter): Promise<Sandbox[]> {
  const { order, after, template, startedAfter } = filter
  let query = db.selectFrom('sandboxes').selectAll().where('tenant', '=', tenant).where('phase', 'in', filter.phases)
  for (const digest of labelDigests(filter.metadata)) {
    query = query.where('id', 'in', db.selectFrom('labels').select('sandbox').where('digest', '=', digest))
  }
  if (template !== undefined) query = query.where('template', '=', template)
  if (startedAfter !== undefined) query = query.where('started_at', '>=', startedAfter)
  if (after) {
    query = query.where((is) =>
      is(is.refTuple('started_at', 'id'), order === 'asc' ? '>' : '<', is.tuple(after.at, after.id)),
    )
  }
  return (await query.orderBy('started_at', order).orderBy('id', order).limit(filter.limit).execute()).map(fromRow)
}

/** In one statement, so that a move cannot arrive between a look at the one kind and a look at the other. */
export async function onOrBoundFor(db: Database, worker: string): Promise<SandboxId[]> {
  const rows = await db
    .selectFrom('sandboxes')
    .select(['id', 'worker', 'state_json'])
    .where((is) => is('worker', '=', worker).or('phase', '=', 'saving'))
    .execute()
  return rows
    .filter((row) => row.worker === worker || JSON.parse(row.state_json).phase.moveTo === worker)
    .map(({ id }) => id as SandboxId)
}

export async function sandboxIds(
  db: Database,
  where: { phases: Phase['name'][]; endsBefore?: number },
): Promise<SandboxId[]> {
  let query = db.selectFrom('sandboxes').select('id').where('phase', 'in', where.phases)
  if (where.endsBefore !== undefined) query = query.where('ends_at', '<=', where.endsBefore)
  return (await query.execute()).map(({ id }) => id as SandboxId)
}
