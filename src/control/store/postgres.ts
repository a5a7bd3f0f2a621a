import { PostgresDialect, type PostgresPoolClient } from 'kysely'
import pg from 'pg'
import { BerthError, messageOf, Outage } from '../../common/errors.ts'
import { SECOND } from '../../common/limits.ts'

const CONNECTIONS = 16
const DEADLINE = 10 * SECOND

/** Of PostgreSQL's error codes: a lost connection, a deadlock, a lack of resources, a shutdown, a standby. */
const PASSING = /^(08|25006|25P03|40|53|55P03|57|58)/
const UNSTORABLE_TEXT = /^22(021|P05)/

export const isPostgres = (location: string) => /^postgres(ql)?:\/\//.test(location)

/** Without the password. */
function nameOfDatabase(url: string): string {
  const { host, pathname } = URL.parse(url) ?? {}
  return `PostgreSQL at ${host}${pathname}`
}

export function postgresDialect(url: string): PostgresDialect {
  const types = new pg.TypeOverrides()
  // Every `bigint` here is a time or a count, far below 2^53.
  types.setTypeParser(pg.types.builtins.INT8, Number)
  const pool = new pg.Pool({
    connectionString: url,
    types,
    max: CONNECTIONS,
    keepAlive: true,
    connectionTimeoutMillis: DEADLINE,
    query_timeout: DEADLINE,
    // A replica that hangs must not keep its locks.
    idle_in_transaction_session_timeout: DEADLINE,
  })
  pool.on('error', () => {}).on('connect', (client) => client.on('error', () => {}))
  const outage = (error: unknown) => new Outage(`cannot reach ${nameOfDatabase(url)}: ${messageOf(error)}`)

  async function connect(): Promise<PostgresPoolClient> {
    const client = await pool.connect().catch((error) => Promise.reject(outage(error)))
    let failure: Outage | undefined
    const query = async (sql: string, parameters?: unknown[]) => {
      if (failure) throw failure
      return client.query(sql, parameters).catch((error) => {
        const code = error instanceof pg.DatabaseError ? (error.code ?? '') : '08'
        if (UNSTORABLE_TEXT.test(code)) throw new BerthError('invalid_argument', 'a name cannot hold a NUL character')
        if (PASSING.test(code)) failure = outage(error)
        throw failure ?? error
      })
    }
    // A connection in doubt is closed, which also rolls its transaction back.
    return { query, release: () => client.release(failure) } as unknown as PostgresPoolClient
  }
  return new PostgresDialect({ pool: { connect, end: () => pool.end() } })
}
