import { createHash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import type { Sandbox, SandboxOpts } from 'e2b'
import { HOUR, MiB } from '../../src/common/limits.ts'
import { RawConnection } from './raw-connection.ts'
import type { Server } from './server.ts'
import { until } from './until.ts'

const SOURCE = readFileSync(join(import.meta.dir, 'port-app.py'), 'utf8')

/** Steering the application goes by another port, and so leaves the connections under test alone. */
const ASIDE = { port: 8002 }

/** What the application saw of a request, which is its answer to any path that it has no other use for. */
export interface Seen {
  line: string
  headers: string[]
  sha256: string
  connection: number
  sandbox: string
  address: [string, number]
}

export type Step =
  ['send' | 'wait' | 'note' | 'drain', string] | ['fill', number] | ['close' | 'reset' | 'shutdown' | 'echo', null]

/** The header that tells the application exactly what to do with the connection. */
export const script = (...steps: Step[]) => ({ 'x-script': JSON.stringify(steps) })

/** The hash of what `/bytes/MEBIBYTES` sends. */
export function hashOfBytes(mebibytes: number): string {
  const hash = createHash('sha256')
  for (let index = 0; index < mebibytes; index++) hash.update(Buffer.alloc(MiB, `${index},`))
  return hash.digest('hex')
}

/** port-app.py in a sandbox: on 127.0.0.1:8000, [::1]:8001, 0.0.0.0:8002, and with a `tls.pem` also on 8443. */
export class PortApp {
  constructor(
    readonly server: Server,
    readonly sandbox: Sandbox,
  ) {}

  static async create(server: Server, options: SandboxOpts = {}): Promise<PortApp> {
    return PortApp.start(server, await server.create({ timeoutMs: HOUR, ...options }))
  }

  static async start(server: Server, sandbox: Sandbox): Promise<PortApp> {
    await sandbox.files.write('app.py', SOURCE)
    await sandbox.commands.run('{ python3 -S app.py & } | grep -q -m1 listening', { timeoutMs: 0 })
    return new PortApp(server, sandbox)
  }

  /** Resolvers differ about `*.localhost`, so the name goes in the header and the connection to the server. */
  headers(port = 8000): Record<string, string> {
    const token = this.sandbox.trafficAccessToken
    return { host: this.sandbox.getHost(port), ...(token && { 'e2b-traffic-access-token': token }) }
  }

  fetch(path: string, { port, ...init }: BunFetchRequestInit & { port?: number } = {}): Promise<Response> {
    return fetch(this.server.url + path, { ...init, headers: { ...this.headers(port), ...init.headers } })
  }

  /** A request that the application answers by these steps. */
  play(...steps: Step[]): Promise<Response> {
    return this.fetch('/', { headers: script(...steps) })
  }

  async seen(...request: Parameters<PortApp['fetch']>): Promise<Seen> {
    const response = await this.fetch(...request)
    if (!response.ok) throw new Error(`${response.status}: ${await response.text()}`)
    return (await response.json()) as Seen
  }

  /** Lets a `wait` step go on, or ends `/ticks/GATE`. */
  async release(gate: string): Promise<void> {
    await (await this.fetch(`/release/${gate}`, ASIDE)).text()
  }

  /** What the application has noted under that name, once it is none of `passing`. */
  note(name: string, ...passing: string[]): Promise<string> {
    return until(async () => {
      const note = await (await this.fetch(`/note/${name}`, ASIDE)).text()
      return passing.includes(note) ? '' : note
    })
  }

  /** A request's head, for a test that writes to a socket itself. */
  head(line: string, headers: Record<string, string | number> = {}, version = '1.1'): string {
    const lines = Object.entries({ ...this.headers(), ...headers }).map(([name, value]) => `${name}: ${value}\r\n`)
    return `${line} HTTP/${version}\r\n${lines.join('')}\r\n`
  }

  /** A request for raw TCP to a port, with the operator's key unless another is given. */
  tunnelHead(port: number | string = 8000, key = this.server.key): string {
    const headers = { host: 'localhost', connection: 'Upgrade', upgrade: 'tcp', 'x-api-key': key }
    return this.head(`GET /berth/v1/sandboxes/${this.sandbox.sandboxId}/ports/${port}/tunnel`, headers)
  }

  async tunnel(port?: number): Promise<RawConnection> {
    const connection = new RawConnection(this.server.url, this.tunnelHead(port))
    const head = await connection.head()
    if (!head.startsWith('HTTP/1.1 101 ')) throw new Error(head + connection.text)
    return connection
  }

  /** An open WebSocket to the application's echo, and all that has come back on it. */
  async webSocket(): Promise<{ socket: WebSocket; received: Buffer[] }> {
    const socket = new WebSocket(`${this.server.url.replace('http', 'ws')}/socket`, { headers: this.headers() })
    const received: Buffer[] = []
    socket.onmessage = ({ data }) => received.push(Buffer.from(data))
    await new Promise((resolve, reject) => Object.assign(socket, { onopen: resolve, onerror: reject }))
    return { socket, received }
  }
}
