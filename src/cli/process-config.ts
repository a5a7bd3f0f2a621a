import type { S3Settings } from '../storage/s3-settings.ts'
import type { PoolSettings } from '../worker/pool.ts'
import type { LogLevel } from './logger.ts'

// What the command line tells the workers that it starts.

/** Artifacts, by digest. */
export interface Builds {
  bun: string
  bridge: string
  agent: string
  runtime: string
  image: string
}

export type RuntimeName = 'firecracker' | 'gvisor'

export interface WorkerConfig {
  dataDir: string
  name: string
  slots: number
  pool: PoolSettings
  builds: Builds
  /** New guests get the first, which `builds` is for. Snapshots of the others can be restored. */
  runtimes: [RuntimeName, ...RuntimeName[]]
  bootMs: number
  logLevel: LogLevel
  storeCacheBytes: number
  /** The closed ranges that the operator has opened, and the servers that look names up. */
  egress: { opened: string[]; dnsServers: string[] }
  statusListen?: string
  /** How long a worker that is told to stop goes on trying to hand its sandboxes over. */
  drainMs?: number
  /** Under `berth up` it is given the cluster's ID. Otherwise it joins over TLS: addresses are HOST:PORT. */
  membership: { cluster: string } | { control: string[]; listen: string; serviceAccountToken?: string }
}

export interface WorkerSecrets {
  joinToken?: string
  trustKey?: string
  upstreamProxy?: string
  trustedRoots: string[]
  /** Without one, the store is the data folder. */
  bucket?: S3Settings
}
