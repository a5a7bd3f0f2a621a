import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { chownSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { run } from '../../../src/common/run.ts'
import { query } from '../../support/postgres-client.ts'
import { readIfPresent } from '../../support/server.ts'
import { until } from '../../support/until.ts'
import { fromCondaForge } from './programs.ts'

const NOBODY = 65_534
const AS_NOBODY = ['setpriv', `--reuid=${NOBODY}`, `--regid=${NOBODY}`, '--clear-groups', '--pdeathsig=QUIT']
const PASSWORD = 'the-tests-own'

/** Call it while the package cache can still be reached. */
export const installPostgres = () => fromCondaForge('postgresql=17')

/** A real PostgreSQL, in this process's network or in the one that `wrapper` enters. */
export class Postgres {
  readonly #folder = mkdtempSync(join(tmpdir(), 'berth-postgres-'))
  #process: ChildProcess | undefined

  private constructor(
    readonly bin: string,
    private readonly host: string,
    private readonly wrapper: string[],
  ) {}

  static async start({ host = '127.0.0.1', wrapper = [] as string[] } = {}): Promise<Postgres> {
    const postgres = new Postgres(await installPostgres(), host, wrapper)
    const [folder, data] = [postgres.#folder, join(postgres.#folder, 'data')]
    chownSync(folder, NOBODY, NOBODY)
    writeFileSync(join(folder, 'password'), PASSWORD)
    const login = ['-U', 'berth', `--pwfile=${join(folder, 'password')}`, '--auth=scram-sha-256']
    await run([...AS_NOBODY, join(postgres.bin, 'initdb'), '--no-sync', '-E', 'UTF8', ...login, data])
    writeFileSync(join(data, 'pg_hba.conf'), 'host all all all scram-sha-256\n')
    await postgres.resume()
    return postgres
  }

  urlOf(database = 'postgres'): string {
    return `postgres://berth:${PASSWORD}@${this.host}:5432/${database}`
  }

  async resume(): Promise<void> {
    const options = [
      '-D',
      join(this.#folder, 'data'),
      '-h',
      this.host,
      '-k',
      '',
      '-c',
      'dynamic_shared_memory_type=mmap',
    ]
    const [command, ...args] = [...this.wrapper, ...AS_NOBODY, join(this.bin, 'postgres'), ...options]
    this.#process = spawn(command, args, { stdio: 'ignore', detached: true })
    await until(() => readIfPresent(join(this.#folder, 'data/postmaster.pid')).includes('ready'))
  }

  /** As a crash would: without a checkpoint. */
  async stop(): Promise<void> {
    const server = this.#process
    this.#process = undefined
    if (server?.kill('SIGQUIT')) await once(server, 'exit')
  }

  /** A backup of one database, and how to put it back in that one's place. */
  async backUp(database: string): Promise<() => Promise<void>> {
    const file = join(this.#folder, 'backup')
    await run([join(this.bin, 'pg_dump'), '--format=custom', '--file', file, this.urlOf(database)])
    return async () => {
      await query(this.urlOf(), `DROP DATABASE ${database} WITH (FORCE)`)
      await query(this.urlOf(), `CREATE DATABASE ${database}`)
      await run([join(this.bin, 'pg_restore'), '--single-transaction', '--dbname', this.urlOf(database), file])
    }
  }

  async close(): Promise<void> {
    await this.stop()
    rmSync(this.#folder, { recursive: true })
  }
}
