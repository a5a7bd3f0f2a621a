import { chownSync, mkdirSync } from 'node:fs'
import { join, resolve } from 'node:path'
import { parseEnv } from 'node:util'
import { CONTROL_UID } from '../channels/cluster-network.ts'
import { readIfPresent, replaceFile } from '../storage/durable-files.ts'

export const DEFAULT_DATA_FOLDER = '/var/lib/berth'

/** Where everything of one installation lives. */
export class DataFolder {
  readonly root: string

  constructor(path: string) {
    this.root = resolve(path)
  }

  /** The database and keys. */
  get control(): string {
    return join(this.root, 'control')
  }
  get sockets(): string {
    return join(this.root, 'sockets')
  }
  get artifacts(): string {
    return join(this.root, 'artifacts')
  }
  get snapshots(): string {
    return join(this.root, 'snapshots')
  }
  /** The lock, and a PID file for each process. */
  get run(): string {
    return join(this.root, 'run')
  }
  get envFile(): string {
    return join(this.root, 'env')
  }

  worker(name: string): string {
    return join(this.root, 'workers', name)
  }

  workerCredentials(name: string): string {
    return join(this.worker(name), 'tls.json')
  }

  prepare(): void {
    for (const folder of [this.control, this.sockets, this.artifacts, this.snapshots, this.run, this.worker('')]) {
      mkdirSync(folder, { recursive: true, mode: 0o700 })
    }
    for (const folder of [this.control, this.sockets]) chownSync(folder, CONTROL_UID, CONTROL_UID)
  }

  async readEnv(): Promise<Partial<Record<'E2B_API_URL' | 'E2B_API_KEY', string>>> {
    return parseEnv((await readIfPresent(this.envFile))?.toString() ?? '')
  }

  /** All four addresses are set, or a client would dial E2B's own. */
  writeEnv(url: URL, apiKey: string): Promise<void> {
    const variables = {
      ...{ E2B_API_URL: url.origin, E2B_SANDBOX_URL: url.origin, E2B_VOLUME_API_URL: url.origin },
      ...{ E2B_DOMAIN: sandboxDomain(url), E2B_API_KEY: apiKey },
    }
    const lines = Object.entries(variables).map(([name, value]) => `export ${name}=${value}\n`)
    return replaceFile(this.envFile, lines.join(''))
  }
}

export const isLoopback = (host: string) => /^(localhost|127\.[\d.]+|\[?::1\]?)$/.test(host)

/** Names under `localhost` reach this machine with no DNS. */
export const sandboxDomain = ({ host, hostname, port }: URL) => (isLoopback(hostname) ? `localhost:${port}` : host)

export const listeningUrl = (host: string, port: number) =>
  new URL(`http://${host.includes(':') ? `[${host}]` : host}:${port}`)
