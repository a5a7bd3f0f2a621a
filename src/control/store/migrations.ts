import { type ColumnDefinitionBuilder, type Kysely, type Migration, PostgresAdapter } from 'kysely'

const required = (column: ColumnDefinitionBuilder) => column.notNull()
const key = (column: ColumnDefinitionBuilder) => column.notNull().primaryKey()
const ofSandbox = (column: ColumnDefinitionBuilder) => column.notNull().references('sandboxes.id').onDelete('cascade')
const ofTenant = (column: ColumnDefinitionBuilder) => column.references('tenants.id')

async function initial(db: Kysely<unknown>): Promise<void> {
  const { schema } = db
  const serial = db.getExecutor().adapter instanceof PostgresAdapter ? 'bigserial' : 'integer'
  await schema.createTable('settings').addColumn('name', 'text', key).addColumn('value', 'text', required).execute()
  await schema
    .createTable('replicas')
    .addColumn('name', 'text', key)
    .addColumn('boot', 'bigint', required)
    .addColumn('alive_until', 'bigint', required)
    .addColumn('machine_json', 'text', required)
    .addColumn('key_version', 'bigint', required)
    .execute()
  await schema
    .createTable('tenants')
    .addColumn('id', 'text', key)
    .addColumn('created_at', 'bigint', required)
    .addColumn('max_running', 'integer')
    .addColumn('max_sandboxes', 'integer')
    .addColumn('max_snapshots', 'integer')
    .addColumn('requests_per_second', 'integer')
    .execute()
  await schema
    .createTable('api_keys')
    .addColumn('id', 'text', key)
    .addColumn('tenant', 'text', (column) => ofTenant(column).notNull())
    .addColumn('hash', 'text', (column) => column.notNull().unique())
    .addColumn('name', 'text')
    .addColumn('scopes_json', 'text', required)
    .addColumn('expires_at', 'bigint')
    .addColumn('created_at', 'bigint', required)
    .addColumn('revoked_at', 'bigint')
    .execute()
  await schema
    .createTable('workers')
    .addColumn('id', 'text', key)
    .addColumn('placement_json', 'text', required)
    .addColumn('boot', 'bigint', required)
    .addColumn('address', 'text', required)
    .addColumn('machine_json', 'text', required)
    .addColumn('offer_json', 'text', required)
    .addColumn('slots', 'integer', required)
    .addColumn('lease_ends', 'bigint', required)
    .addColumn('draining', 'integer', required)
    .addColumn('home', 'text', required)
    .addColumn('key_version', 'bigint', required)
    .addColumn('room', 'integer', required)
    .execute()
  await schema
    .createTable('templates')
    .addColumn('id', 'text', key)
    .addColumn('tenant', 'text', ofTenant)
    .addColumn('alias', 'text')
    .addColumn('kind', 'text', required)
    .addColumn('spec_json', 'text', required)
    .addColumn('snapshot_id', 'text')
    .addColumn('source', 'text')
    .addColumn('created_at', 'bigint', required)
    .addUniqueConstraint('templates_alias', ['alias', 'tenant'])
    .execute()
  await schema
    .createTable('sandboxes')
    .addColumn('id', 'text', key)
    .addColumn('tenant', 'text', (column) => ofTenant(column).notNull())
    .addColumn('idempotency_key', 'text')
    .addColumn('template', 'text', required)
    .addColumn('spec_json', 'text', required)
    .addColumn('state_json', 'text', required)
    .addColumn('epoch', 'bigint', required)
    .addColumn('owner', 'text', required)
    .addColumn('started_at', 'bigint', required)
    .addColumn('ends_at', 'bigint', required)
    .addColumn('phase', 'text', required)
    .addColumn('worker', 'text')
    .addColumn('generation', 'bigint', required)
    .addColumn('activation', 'bigint', required)
    .addColumn('boot', 'bigint')
    .addColumn('snapshot_id', 'text')
    .addColumn('pending_snapshot_id', 'text')
    .addUniqueConstraint('sandboxes_idempotency', ['tenant', 'idempotency_key'])
    .execute()
  await schema
    .createTable('labels')
    .addColumn('sandbox', 'text', ofSandbox)
    .addColumn('digest', 'text', required)
    .addPrimaryKeyConstraint('labels_key', ['sandbox', 'digest'])
    .execute()
  await schema
    .createTable('grants')
    .addColumn('sandbox', 'text', ofSandbox)
    .addColumn('api_key', 'text', (column) => column.notNull().references('api_keys.id'))
    .addColumn('issued_at', 'bigint', required)
    .addPrimaryKeyConstraint('grants_key', ['sandbox', 'api_key'])
    .execute()
  await schema
    .createTable('events')
    .addColumn('id', serial, (column) => column.primaryKey())
    .addColumn('sandbox', 'text', ofSandbox)
    .addColumn('at', 'bigint', required)
    .addColumn('kind', 'text', required)
    .addColumn('detail_json', 'text', required)
    .execute()
  await schema
    .createTable('secrets')
    .addColumn('id', 'text', key)
    .addColumn('tenant', 'text', (column) => ofTenant(column).notNull())
    .addColumn('name', 'text', required)
    .addColumn('sealed', 'text', required)
    .addColumn('version', 'integer', required)
    .addColumn('metadata_json', 'text', required)
    .addColumn('created_at', 'bigint', required)
    .addColumn('updated_at', 'bigint', required)
    .addUniqueConstraint('secrets_name', ['tenant', 'name'])
    .execute()

  const indexes: [table: string, ...columns: string[]][] = [
    ['sandboxes', 'tenant', 'started_at', 'id'],
    ['sandboxes', 'tenant', 'phase'],
    ['sandboxes', 'phase', 'ends_at'],
    ['sandboxes', 'worker'],
    ['sandboxes', 'snapshot_id'],
    ['sandboxes', 'pending_snapshot_id'],
    ['templates', 'snapshot_id'],
    ['templates', 'tenant', 'kind'],
    ['templates', 'tenant', 'created_at', 'id'],
    ['templates', 'kind'],
    ['templates', 'source'],
    ['workers', 'room desc', 'id'],
    ['labels', 'digest'],
    ['grants', 'issued_at'],
    ['events', 'sandbox', 'id'],
  ]
  for (const [table, ...columns] of indexes) {
    await schema
      .createIndex(`${table}_by_${columns.join('_').replace(' ', '_')}`)
      .on(table)
      .columns(columns)
      .execute()
  }
}

/** Applied in order of name. One that has been released is never edited. */
export const migrations: Record<string, Migration> = { '0001-initial': { up: initial } }
