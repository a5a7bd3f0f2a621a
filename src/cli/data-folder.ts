import { chownSync, lchownSync, mkdirSync, readdirSync } from 'node:fs'
import { join, resolve } from 'node:path'
import { CONTROL_UID } from '../channels/cluster-network.ts'
import { BerthError, messageOf } from '../common/errors.ts'
import { replaceFile } from '../storage/durable-files.ts'
import { clientVariables, envFileIn, exportLines, readEnvFile } from './env-file.ts'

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
    return envFileIn(this.root)
  }

  worker(name: string): string {
    return join(this.root, 'workers', name)
  }

  /** A folder for each guest that was started ahead of need. */
  pool(name: string): string {
    return join(this.worker(name), 'pool')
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

  async readEnv() {
    return readEnvFile(this.envFile)
  }

  writeEnv(url: URL, apiKey: string): Promise<void> {
    return replaceFile(this.envFile, exportLines(clientVariables(url, apiKey)))
  }
}

export const listeningUrl = (host: string, port: number, isSecure = false) =>
  new URL(`${isSecure ? 'https' : 'http'}://${host.includes(':') ? `[${host}]` : host}:${port}`)
