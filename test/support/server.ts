import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, symlinkSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { parseEnv } from 'node:util'
import { Sandbox, type SandboxOpts } from 'e2b'
import type { CgroupLocation } from '../../src/linux/cgroup.ts'
import { newDatabase } from './postgres-client.ts'
import { SLOWNESS, until } from './until.ts'

export const BERTH = join(import.meta.dir, '../../bin/berth')

// A client that missed the options below must find nothing, and never E2B's own servers.
delete process.env.E2B_DEBUG
for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL', 'E2B_VOLUME_API_URL']) process.env[name] = 'http://127.0.0.1:1'
process.env.E2B_DOMAIN = 'localhost:1'

// A test's runtime is never left to the machine. The benchmark's is, as a user's would be.
if (process.env.NODE_ENV === 'test') process.env.BERTH_RUNTIME ??= 'gvisor'
// Most tests have few sandboxes, and would spend more on a pool than it saves. Its own tests turn it on.
if (process.env.NODE_ENV === 'test') process.env.BERTH_POOL_SIZE ??= '0'
export const RUNTIME = process.env.BERTH_RUNTIME

/** What a worker has noted about one generation that it runs. */
export interface GuestNote {
  folder: string
  cgroup: CgroupLocation
  guest: { processes: Record<'runtime' | 'bridge', { pid: number; started: string; executable: string }> }
}

/** A real `berth up` on a data folder of its own. */
export class Server {
  url = ''
  key = ''
  /** All that it has printed. */
  output = ''
  process: ChildProcess | undefined
  /** Whatever a sandbox dials or looks up goes to a closed port. Only a test in a network of its own may change that. */
  egressFlags = ['--upstream-proxy', 'http://127.0.0.1:1', '--dns-server', '127.0.0.1:1']
  env = { ...process.env }
  readonly #cgroups = new Set<string>()

  constructor(
    readonly flags: string[] = [],
    readonly dataDir = mkdtempSync(join(tmpdir(), 'berth-')),
  ) {}

  static async start(...flags: string[]): Promise<Server> {
    return new Server(flags).start()
  }

  /** A second start keeps the port, so that clients made before it still work. */
  async start(): Promise<this> {
    const postgres = process.env.BERTH_TEST_POSTGRES
    if (postgres) this.env.BERTH_DATABASE_URL ??= await newDatabase(postgres)
    const port = this.url ? new URL(this.url).port : '0'
    const flags = [...this.egressFlags, ...(SLOWNESS > 1 ? eased(this.dataDir) : []), ...this.flags]
    const child = spawn(BERTH, ['up', '--data-dir', this.dataDir, '--port', port, ...flags], {
      detached: true,
      env: this.env,
    })
    this.process = child
    const from = this.output.length
    for (const pipe of [child.stdout, child.stderr]) pipe.on('data', (bytes) => (this.output += bytes))
    await until(
      () => {
        if (child.exitCode !== null) throw new Error(`berth up ended:\n${this.output.slice(from)}`)
        return this.output.includes('Berth is serving', from)
      },
      { ms: 600_000 },
    )
    const env = parseEnv(readFileSync(join(this.dataDir, 'env'), 'utf8')) as Record<string, string>
    this.url = env.E2B_API_URL as string
    this.key = env.E2B_API_KEY as string
    if (!this.flags.join(' ').includes('--workers 0')) await this.healthy()
    return this
  }

  healthy(): Promise<unknown> {
    return until(async () => (await fetch(`${this.url}/berth/v1/health`).catch(() => undefined))?.ok)
  }

  /** The options that point an E2B client here. */
  get client() {
    const patience = SLOWNESS > 1 && { requestTimeoutMs: 0 }
    return { apiKey: this.key, apiUrl: this.url, sandboxUrl: this.url, domain: new URL(this.url).host, ...patience }
  }

  create(options: SandboxOpts = {}): Promise<Sandbox> {
    return Sandbox.create({ ...this.client, ...(SLOWNESS > 1 && { timeoutMs: 3_600_000 }), ...options })
  }

  /** A REST call with the operator's key, unless another is given. */
  async api(method: string, path: string, body?: unknown, key = this.key) {
    const response = await fetch(this.url + path, {
      method,
      headers: { 'x-api-key': key },
      body: JSON.stringify(body),
      timeout: false,
    })
    const text = await response.text()
    return { status: response.status, headers: response.headers, body: text ? JSON.parse(text) : undefined }
  }

  /** The headers that a raw request to a sandbox needs. */
  headersFor(sandbox: Sandbox): Record<string, string> {
    const token = (sandbox as unknown as { envdAccessToken: string }).envdAccessToken
    return { 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '49983', 'x-access-token': token }
  }

  /** One of Berth's own calls on a sandbox, which must succeed. */
  async #own(method: string, { sandboxId }: { sandboxId: string }, call: string, body?: object) {
    const answer = await this.api(method, `/berth/v1/sandboxes/${sandboxId}/${call}`, body)
    if (answer.status !== 200) throw new Error(`${call} answered ${answer.status}: ${answer.body?.message}`)
    return answer.body
  }

  execution = (sandbox: { sandboxId: string }) => this.#own('GET', sandbox, 'execution')
  events = (sandbox: { sandboxId: string }) => this.#own('GET', sandbox, 'events')
  move = (sandbox: { sandboxId: string }, worker?: string) => this.#own('POST', sandbox, 'move', { worker })

  /** Of `control`, or of a worker. */
  pidOf(name: string): number {
    return Number(readFileSync(join(this.dataDir, 'run', `${name}.pid`), 'utf8'))
  }

  /** The generations that workers hold now: of one sandbox, or of all. */
  guests(sandbox?: { sandboxId: string }): GuestNote[] {
    const pattern = new Bun.Glob(`workers/*/executions/${sandbox?.sandboxId ?? '*'}.*/guest.json`)
    return [...pattern.scanSync({ cwd: this.dataDir, absolute: true, followSymlinks: true })].flatMap((path) => {
      const note = JSON.parse(readIfPresent(path) || 'null')
      if (!note) return []
      for (const folder of Object.values<string>(note.cgroup.folders)) this.#cgroups.add(join(folder, '..'))
      return { ...note, folder: join(path, '..') }
    })
  }

  /** Signals it as a terminal would, and returns its exit code. */
  async stop(signal: NodeJS.Signals = 'SIGTERM'): Promise<number | null> {
    const child = this.process
    this.process = undefined
    if (!child?.pid || child.exitCode !== null || child.signalCode) return child?.exitCode ?? null
    this.guests()
    const exit = once(child, 'exit')
    process.kill(-child.pid, signal)
    return (await exit)[0]
  }

  /** What a stopped server has left behind, or logged as a fault of its own. */
  leaks(): string[] {
    const processes = readdirSync('/proc').filter(
      (pid) => /^\d+$/.test(pid) && readIfPresent(`/proc/${pid}/cmdline`).includes(`${this.dataDir}`),
    )
    return [
      ...processes.map((pid) => `process ${readIfPresent(`/proc/${pid}/cmdline`).slice(0, 200)}`),
      ...new Bun.Glob('workers/*/{executions,pool}/*').scanSync({ cwd: this.dataDir, onlyFiles: false }),
      ...[...this.#cgroups].filter((folder) => existsSync(folder)),
      ...this.output.split('\n').filter((line) => line.includes('"level":50')),
    ]
  }

  /** Kills its sandboxes, stops it, and fails if anything is left. */
  async close(): Promise<void> {
    // After a timeout the test runner has killed it, and its sandboxes still need removing.
    if (this.process?.exitCode !== null || this.process.signalCode) await this.start()
    this.guests()
    const listed = await this.api('GET', '/v2/sandboxes?limit=1000')
    await Promise.all(
      listed.body.map(({ sandboxID }: { sandboxID: string }) => this.api('DELETE', `/sandboxes/${sandboxID}`)),
    )
    const code = await this.stop()
    const leaks = this.leaks()
    if (code !== 0 || leaks.length > 0)
      throw new Error(`exit code ${code}; left behind:\n${leaks.join('\n')}\n${this.output}`)
    rmSync(this.dataDir, { recursive: true })
  }
}

/** Under emulation servers share their boots, and have small sandboxes and a long lease unless a test says otherwise. */
function eased(dataDir: string): string[] {
  const [shared, own] = [join(tmpdir(), 'boots'), join(dataDir, 'boots')]
  mkdirSync(shared, { recursive: true })
  if (!existsSync(own)) symlinkSync(shared, own)
  return ['--cpus', '1', '--memory-mib', '256', '--lease-seconds', '120']
}

export function readIfPresent(path: string): string {
  try {
    return readFileSync(path, 'utf8')
  } catch {
    return ''
  }
}
