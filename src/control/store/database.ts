import { type SQLQueryBindings, Database as Sqlite } from 'bun:sqlite'
import { Kysely, Migrator, SqliteDialect } from 'kysely'
import { hasCode, messageOf, Outage } from '../../common/errors.ts'
import { MiB } from '../../common/limits.ts'
import { migrations } from './migrations.ts'
import { isPostgres, postgresDialect } from './postgres.ts'
import type { Database, Schema } from './schema.ts'

/** Bun's own cache holds 20, fewer than one move uses. */
const STATEMENTS_KEPT = 500
const RESERVE = 16 * MiB

/** Opens a SQLite file or a postgres:// URL, and brings it up to this release's schema. */
export async function openDatabase(location: string): Promise<Database> {
  if (!isPostgres(location)) return openSqlite(location)
  const db = new Kysely<Schema>({ dialect: postgresDialect(location) })
  await migrate(db)
  return db
}

async function openSqlite(path: string): Promise<Database> {
  const sqlite = new Sqlite(path)
  // FULL, since a pause is acknowledged on the strength of a commit.
  sqlite.run(
    'PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA busy_timeout = 5000',
  )
  const db = new Kysely<Schema>({ dialect: dialectOver(sqlite) })
  await migrate(db)
  reserveRoom(sqlite)
  return db
}

/**
 * Grows the file and its log, and leaves the pages free for reuse. So when sandboxes fill the disk, leases can still
 * be renewed and sandboxes deleted. If it is full already, the last start's reserve will have to do.
 */
function reserveRoom(sqlite: Sqlite): void {
  try {
    sqlite.run(`CREATE TABLE IF NOT EXISTS reserve AS SELECT zeroblob(${RESERVE}) AS room`)
    sqlite.run('DROP TABLE reserve')
  } catch (error) {
    if (!hasCode(error, 'SQLITE_FULL')) throw error
  }
}

export async function migrate(db: Database): Promise<void> {
  const { error } = await new Migrator({ db, provider: { getMigrations: async () => migrations } }).migrateToLatest()
  if (error instanceof Outage) throw error
  if (error) throw new Error(`cannot migrate the database; was it written by a newer Berth? ${messageOf(error)}`)
}

export function dialectOver(sqlite: Sqlite): SqliteDialect {
  const compile = (sql: string) => {
    const statement = sqlite.prepare(sql)
    const bound = (parameters: readonly unknown[]) => parameters as SQLQueryBindings[]
    return {
      reader: statement.columnNames.length > 0,
      all: (parameters: readonly unknown[]) => statement.all(...bound(parameters)),
      run: (parameters: readonly unknown[]) => statement.run(...bound(parameters)),
      iterate: (parameters: readonly unknown[]) => statement.iterate(...bound(parameters)),
    }
  }
  const statements = new Map<string, ReturnType<typeof compile>>()
  const prepare = (sql: string) => {
    const statement = statements.get(sql) ?? compile(sql)
    if (statements.size >= STATEMENTS_KEPT) statements.clear()
    statements.set(sql, statement)
    return statement
  }
  return new SqliteDialect({ database: { prepare, close: () => sqlite.close() } })
}
