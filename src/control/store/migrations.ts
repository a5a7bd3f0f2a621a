import { type ColumnDefinitionBuilder, type Kysely, type Migration, PostgresAdapter, type SchemaModule } from 'kysely'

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

  await createIndexes(schema, [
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
  ])
}

async function createIndexes(schema: SchemaModule, indexes: [table: string, ...columns: string[]][]) {
  for (const [table, ...columns] of indexes) {
    await schema
      .createIndex(`${table}_by_${columns.join('_').replace(' ', '_')}`)
      .on(table)
      .columns(columns)
      .execute()
  }
}

async function templateBuilds({ schema }: Kysely<unknown>): Promise<void> {
  const ofTemplate = (column: ColumnDefinitionBuilder) =>
    column.notNull().references('templates.id').onDelete('cascade')
  for (const table of ['templates', 'sandboxes'])
    await schema.alterTable(table).addColumn('built_image', 'text').execute()
  await schema
    .createTable('builds')
    .addColumn('id', 'text', key)
    .addColumn('template', 'text', ofTemplate)
    .addColumn('status', 'text', required)
    .addColumn('terms_json', 'text', required)
    .addColumn('failure_json', 'text')
    .addColumn('owner', 'text')
    .addColumn('sandbox', 'text')
    .addColumn('kept_from', 'bigint', required)
    .addColumn('created_at', 'bigint', required)
    .execute()
  await schema
    .createTable('build_logs')
    .addColumn('build', 'text', (column) => column.notNull().references('builds.id').onDelete('cascade'))
    .addColumn('number', 'integer', required)
    .addColumn('entry_json', 'text', required)
    .addPrimaryKeyConstraint('build_logs_key', ['build', 'number'])
    .execute()
  await schema
    .createTable('tags')
    .addColumn('template', 'text', ofTemplate)
    .addColumn('tag', 'text', required)
    .addColumn('build', 'text', (column) => column.notNull().references('templates.id'))
    .addColumn('created_at', 'bigint', required)
    .addPrimaryKeyConstraint('tags_key', ['template', 'tag'])
    .execute()
  await schema
    .createTable('uploads')
    .addColumn('id', 'text', key)
    .addColumn('tenant', 'text', (column) => ofTenant(column).notNull())
    .addColumn('name', 'text', required)
    .addColumn('size', 'bigint')
    .addColumn('digest', 'text')
    .addColumn('created_at', 'bigint', required)
    .addColumn('used_at', 'bigint', required)
    .execute()
  await createIndexes(schema, [
    ['templates', 'built_image'],
    ['sandboxes', 'built_image'],
    ['builds', 'template'],
    ['builds', 'status'],
    ['tags', 'build'],
    ['uploads', 'tenant', 'name'],
  ])
}

async function buildProducts({ schema }: Kysely<unknown>): Promise<void> {
  await schema
    .createTable('build_products')
    .addColumn('id', 'text', key)
    .addColumn('tenant', 'text', (column) => ofTenant(column).notNull())
    .addColumn('size', 'bigint', required)
    .execute()
  await createIndexes(schema, [['build_products', 'tenant']])
}

/** Applied in order of name. One that has been released is never edited. */
export const migrations: Record<string, Migration> = {
  '0001-initial': { up: initial },
  '0002-template-builds': { up: templateBuilds },
  '0003-build-products': { up: buildProducts },
}
