import type { KeyPair } from '../channels/cluster-network.ts'
import type { S3Settings } from '../storage/s3-settings.ts'
import type { Resources } from '../wire/cluster-calls.ts'
import type { LogLevel } from './logger.ts'

// What the command line tells the processes that it starts.

export interface ControlConfig {
  dataDir: string
  host: string
  port: number
  publicUrl?: string
  /** Where workers on other hosts or networks join, as HOST:PORT. */
  clusterListen?: string
  leaseMs: number
  /** How many workers to hear from before reporting health. */
  localWorkers: number
  privatePorts?: boolean
  logLevel: LogLevel
  operatorKeyHash: string
  base: { image: string; resources: Resources }
}

export interface ControlSecrets {
  tls?: KeyPair
}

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
  builds: Builds
  /** New guests get the first, which `builds` is for. Snapshots of the others can be restored. */
  runtimes: [RuntimeName, ...RuntimeName[]]
  bootMs: number
  logLevel: LogLevel
  storeCacheBytes: number
  /** The closed ranges that the operator has opened, and the servers that look names up. */
  egress: { opened: string[]; dnsServers: string[] }
  /** For a worker that joins over TLS: the two addresses, as HOST:PORT. */
  network?: { control: string; listen: string }
}

export interface WorkerSecrets {
  upstreamProxy?: string
  trustedRoots: string[]
  /** Without one, the store is the data folder. */
  bucket?: S3Settings
}
