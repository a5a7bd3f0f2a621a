import { chownSync, lchownSync, mkdirSync, readdirSync } from 'node:fs'
import { isIPv4 } from 'node:net'
import { join, resolve } from 'node:path'
import { parseEnv } from 'node:util'
import { CONTROL_UID } from '../channels/cluster-network.ts'
import { BerthError, messageOf } from '../common/errors.ts'
import { readIfPresent, replaceFile } from '../storage/durable-files.ts'

export const DEFAULT_DATA_FOLDER = '/var/lib/berth'
export const API_KEY = /^e2b_[0-9a-f]{40}$/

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
  /** Templates' booted virtual machines. */
  get boots(): string {
    return join(this.root, 'boots')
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

  /** A folder for each generation that the worker runs. */
  executions(name: string): string {
    return join(this.worker(name), 'executions')
  }

  prepare(): void {
    try {
      for (const folder of [this.control, this.sockets, this.artifacts, this.snapshots, this.run, this.worker('')]) {
        mkdirSync(folder, { recursive: true, mode: 0o700 })
      }
      for (const folder of [this.control, this.sockets]) chownSync(folder, CONTROL_UID, CONTROL_UID)
      // A copied or restored folder may have lost its owners.
      for (const name of readdirSync(this.control)) lchownSync(join(this.control, name), CONTROL_UID, CONTROL_UID)
    } catch (error) {
      throw new BerthError('invalid_argument', `cannot keep data in ${this.root}: ${messageOf(error)}`)
    }
  }

  /** Undefined before the first start. Whatever key stands there becomes an operator's, so it must be a real one. */
  async readEnv(): Promise<{ url: string | undefined; apiKey: string } | undefined> {
    const bytes = await readIfPresent(this.envFile)
    if (!bytes) return undefined
    const { E2B_API_URL: url, E2B_API_KEY: apiKey = '' } = parseEnv(new TextDecoder().decode(bytes))
    if (API_KEY.test(apiKey)) return { url, apiKey }
    throw new BerthError(
      'invalid_argument',
      `${this.envFile} has no E2B_API_KEY of the form e2b_ and 40 hex digits; mend it, or delete the file to get a new key`,
    )
  }

  /** All four addresses are set, or a client would dial E2B's own. */
  writeEnv(url: URL, apiKey: string): Promise<void> {
    const variables = {
      E2B_API_URL: url.origin,
      E2B_SANDBOX_URL: url.origin,
      E2B_VOLUME_API_URL: url.origin,
      E2B_DOMAIN: sandboxDomain(url),
      E2B_API_KEY: apiKey,
    }
    const lines = Object.entries(variables).map(([name, value]) => `export ${name}=${value}\n`)
    return replaceFile(this.envFile, lines.join(''))
  }
}

export const isLoopback = (host: string) =>
  /^(localhost|::1|\[::1\])$/.test(host) || (isIPv4(host) && host.startsWith('127.'))

/** Names under `localhost` reach this machine with no DNS. */
export const sandboxDomain = ({ host, hostname }: URL) =>
  isLoopback(hostname) ? host.replace(hostname, 'localhost') : host

export const listeningUrl = (host: string, port: number, isSecure = false) =>
  new URL(`${isSecure ? 'https' : 'http'}://${host.includes(':') ? `[${host}]` : host}:${port}`)
