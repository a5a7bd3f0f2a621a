import { Database as Sqlite } from 'bun:sqlite'
import { Kysely, SqliteDialect } from 'kysely'
import { sleep } from '../../src/common/clock.ts'
import type { State } from '../../src/control/lifecycle/machine.ts'
import { dialectOver, migrate } from '../../src/control/store/database.ts'
import type { Database, Schema } from '../../src/control/store/schema.ts'
import type { Process } from './world.ts'

/** A committed change of a sandbox's row. */
export interface Commit {
  id: string
  before: State
  after: State
  epochStep: number
  endsAt: number
}

const TABLES = [
  'audit',
  'settings',
  'events',
  'grants',
  'labels',
  'sandboxes',
  'templates',
  'workers',
  'api_keys',
  'tenants',
]

// One database serves every run, emptied in between: migrating it takes longer than a run.
export const sqlite = new Sqlite(':memory:')
const dialect = dialectOver(sqlite)
await migrate(new Kysely<Schema>({ dialect }))
sqlite.run(`
  PRAGMA foreign_keys = ON;
  CREATE TABLE audit (id, before, after, epochStep, endsAt);
  CREATE TRIGGER audited AFTER UPDATE OF epoch ON sandboxes BEGIN
    INSERT INTO audit VALUES (old.id, old.state_json, new.state_json, new.epoch - old.epoch, old.ends_at);
  END`)
const empty = TABLES.map((table) => sqlite.prepare(`DELETE FROM ${table}`))
const takeAudit = sqlite.prepare<Commit & { before: string; after: string }, []>('DELETE FROM audit RETURNING *')

/** The database that a run's controllers share. Any query or transaction may be slow to start. */
export class SharedDatabase {
  readonly #driver = dialect.createDriver()
  readonly #ready = this.#driver.init()

  constructor(private readonly onCommit: (commit: Commit) => void) {
    for (const statement of empty) statement.run()
  }

  /** The wait is where other work cuts in, and where a controller can die between two of its queries. */
  connect(owner: Process, slowChance: number): Database {
    const { random } = owner.world
    const shared = this.#driver
    const createDriver = () => ({
      init: () => this.#ready,
      acquireConnection: async () => {
        if (random.chance(slowChance)) await sleep(owner, random.span(0.1, 100))
        return shared.acquireConnection()
      },
      beginTransaction: shared.beginTransaction.bind(shared),
      commitTransaction: async (connection: Parameters<typeof shared.commitTransaction>[0]) => {
        await shared.commitTransaction(connection)
        for (const row of takeAudit.all()) {
          this.onCommit({ ...row, before: JSON.parse(row.before), after: JSON.parse(row.after) })
        }
      },
      rollbackTransaction: shared.rollbackTransaction.bind(shared),
      releaseConnection: shared.releaseConnection.bind(shared),
      destroy: async () => {},
    })
    const { createAdapter, createIntrospector, createQueryCompiler } = SqliteDialect.prototype
    return new Kysely<Schema>({ dialect: { createAdapter, createIntrospector, createQueryCompiler, createDriver } })
  }
}
