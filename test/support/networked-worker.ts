import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { readlinkSync } from 'node:fs'
import { run } from '../../src/common/run.ts'
import { workerIs } from './machine-state.ts'
import { BERTH, type Server } from './server.ts'
import { until } from './until.ts'

export const CLUSTER_PORT = 7481
/** The namespaces' own range, which holds nothing but Berth. */
const OPEN = ['--egress-open', '10.0.0.0/16']

/** A worker in a network namespace of its own, joined to this process's by a veth pair, and to Berth by TLS. */
export class NetworkedWorker {
  readonly name: string
  readonly #subnet: string
  /** Keeps the namespace while no worker runs in it. */
  readonly #holder = spawn('unshare', ['--net', '--', 'cat'])
  #supervisor: ChildProcess | undefined

  constructor(
    private readonly server: Server,
    number: number,
  ) {
    this.name = `n${number}`
    this.#subnet = `10.0.${number}`
  }

  async join(): Promise<void> {
    const [{ name }, subnet, pid] = [this, this.#subnet, String(this.#holder.pid)]
    await until(() => readlinkSync(`/proc/${pid}/ns/net`) !== readlinkSync('/proc/self/ns/net'))
    await run(['ip', 'link', 'add', name, 'type', 'veth', 'peer', 'name', 'uplink', 'netns', pid])
    await run(['ip', 'address', 'add', `${subnet}.1/24`, 'dev', name])
    await this.setLink('up')
    await run(this.#inside('ip', 'address', 'add', `${subnet}.2/24`, 'dev', 'uplink'))
    await run(this.#inside('ip', 'link', 'set', 'uplink', 'up'))
    await this.start()
  }

  async start(): Promise<void> {
    const { name, server } = this
    const addresses = ['--control', `${this.#subnet}.1:${CLUSTER_PORT}`, '--listen', `${this.#subnet}.2:7482`]
    const [command = '', ...args] = this.#inside(
      BERTH,
      'worker',
      name,
      '--data-dir',
      server.dataDir,
      ...addresses,
      ...OPEN,
    )
    const from = server.output.length
    const child = spawn(command, args, { env: server.env })
    this.#supervisor = child
    for (const pipe of [child.stdout, child.stderr]) pipe.on('data', (bytes) => (server.output += bytes))
    await until(() => server.output.includes(`Worker ${name} is running`, from))
    await workerIs(server, name, 'ready')
  }

  async setLink(state: 'up' | 'down'): Promise<void> {
    await run(['ip', 'link', 'set', this.name, state])
  }

  signal(signal: NodeJS.Signals): void {
    process.kill(this.server.pidOf(this.name), signal)
  }

  /** Its supervisor too, so that it stays dead. */
  async kill(): Promise<void> {
    this.signal('SIGSTOP')
    await this.stop('SIGKILL')
    this.signal('SIGKILL')
  }

  /** Returns its supervisor's exit code. */
  async stop(signal: NodeJS.Signals = 'SIGTERM'): Promise<number | null | undefined> {
    const supervisor = this.#supervisor
    this.#supervisor = undefined
    return supervisor?.kill(signal) ? (await once(supervisor, 'exit'))[0] : undefined
  }

  async close(): Promise<void> {
    await this.stop()
    this.#holder.stdin.end()
  }

  #inside(...command: string[]): string[] {
    return ['nsenter', `--net=/proc/${this.#holder.pid}/ns/net`, '--', ...command]
  }
}
