import { randomBytes } from 'node:crypto'
import { mkdtempSync, rmSync } from 'node:fs'
import { networkInterfaces, tmpdir } from 'node:os'
import { join } from 'node:path'
import { run } from '../../../src/common/run.ts'
import { allProcesses } from '../../../src/linux/process-identity.ts'
import { berth } from '../../support/cli.ts'
import { newDatabase, query } from '../../support/postgres-client.ts'
import { Server } from '../../support/server.ts'
import { Postgres } from './postgres.ts'

type Run = ReturnType<typeof berth>

/** Fixed ports are free there, and nothing can leave. */
export async function useEmptyNetwork(): Promise<void> {
  if (Object.keys(networkInterfaces()).length > 0)
    throw new Error('run this with `unshare --net`, as npm run test:cluster does')
  await run(['ip', 'link', 'set', 'lo', 'up'])
}

/** Replicas and workers as plain processes, on real PostgreSQL. The workers share a folder as their store. */
export class DirectCluster {
  readonly dataDir = mkdtempSync(join(tmpdir(), 'berth-direct-'))
  readonly env: Record<string, string>
  readonly running = new Map<string, Run>()
  readonly #all: Run[] = []

  private constructor(
    readonly postgres: Postgres,
    readonly databaseUrl: string,
    private readonly controlFlags: string[],
  ) {
    this.env = {
      ...process.env,
      BERTH_DATABASE_URL: databaseUrl,
      BERTH_MASTER_KEY: randomBytes(32).toString('hex'),
      BERTH_OPERATOR_KEY: `e2b_${randomBytes(20).toString('hex')}`,
      BERTH_JOIN_TOKEN: randomBytes(32).toString('hex'),
    }
  }

  /** Replicas `c1` and `c2` start together, on an empty database, and workers `w1` and `w2` with them. */
  static async start(...controlFlags: string[]): Promise<DirectCluster> {
    await useEmptyNetwork()
    const postgres = await Postgres.start()
    const cluster = new DirectCluster(postgres, await newDatabase(postgres.urlOf()), controlFlags)
    await Promise.all([1, 2].flatMap((number) => [cluster.startReplica(number), cluster.startWorker(number)]))
    return cluster
  }

  /** A client's view through one replica. */
  via(number: number): Server {
    const url = `http://127.0.0.1:${7000 + number}`
    return Object.assign(new Server([], this.dataDir), { url, key: this.env.BERTH_OPERATOR_KEY })
  }

  launchReplica(number: number, { name = `c${number}`, env = {} } = {}): Run {
    const ports = ['--port', `${7000 + number}`, '--cluster-listen', `127.0.0.1:${7100 + number}`]
    const status = ['--status-listen', `127.0.0.1:${7400 + number}`]
    return this.#launch(`c${number}`, ['control', '--name', name, ...ports, ...status, ...this.controlFlags], env)
  }

  launchWorker(number: number, { name = `w${number}`, env = {}, dataDir = this.dataDir } = {}): Run {
    const control = [1, 2].flatMap((replica) => ['--control', `127.0.0.1:${7100 + replica}`])
    const own = ['--listen', `127.0.0.1:${7200 + number}`, '--status-listen', `127.0.0.1:${7300 + number}`]
    return this.#launch(`w${number}`, ['worker', name, '--data-dir', dataDir, ...control, ...own], env)
  }

  startReplica = (number: number) => this.launchReplica(number).prints('is serving')
  startWorker = (number: number) => this.launchWorker(number).prints('is running')

  /** The process that does the work, under its supervisor. */
  pidOf(name: string): number {
    return allProcesses().find(({ parent }) => parent === this.running.get(name)?.pid)?.pid as number
  }

  /** Its supervisor too, so that it stays dead. */
  async kill(name: string): Promise<void> {
    const [supervisor, pid] = [this.running.get(name) as Run, this.pidOf(name)]
    process.kill(supervisor.pid, 'SIGSTOP')
    for (const each of [pid, supervisor.pid]) process.kill(each, 'SIGKILL')
    await supervisor.exit
  }

  async stop(name: string): Promise<number | string> {
    const supervisor = this.running.get(name) as Run
    await supervisor[Symbol.asyncDispose]()
    return supervisor.exit
  }

  sql = (text: string, ...parameters: unknown[]) => query(this.databaseUrl, text, parameters)

  get output(): string {
    return this.#all.map(({ output }) => output).join('')
  }

  /** Fails if anything is left, or was logged as a fault and is not among those `expected`. */
  async close(expected = /$^/): Promise<void> {
    const server = this.via(1)
    try {
      server.guests()
      for (const { sandboxID } of (await server.api('GET', '/v2/sandboxes?limit=1000')).body) {
        await server.api('DELETE', `/sandboxes/${sandboxID}`)
      }
    } finally {
      for (const role of 'wc')
        await Promise.all([...this.running.keys()].filter((name) => name[0] === role).map((name) => this.stop(name)))
      await this.postgres.close()
    }
    server.output = this.output
    const leaks = server.leaks().filter((leak) => !expected.test(leak))
    if (leaks.length > 0) throw new Error(`left behind:\n${leaks.join('\n')}`)
    rmSync(this.dataDir, { recursive: true })
  }

  #launch(name: string, args: string[], env: object): Run {
    const started = berth(args, { env: { ...this.env, ...env } })
    this.running.set(name, started)
    this.#all.push(started)
    return started
  }
}
