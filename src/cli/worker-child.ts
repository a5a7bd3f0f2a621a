import { readFileSync } from 'node:fs'
import { totalmem } from 'node:os'
import { getCACertificates } from 'node:tls'
import { MiB, SECOND } from '../common/limits.ts'
import { s3Settings } from '../storage/s3-settings.ts'
import { Child } from './child.ts'
import type { DataFolder } from './data-folder.ts'
import type { LogLevel } from './logger.ts'
import { say } from './output.ts'
import type { WorkerConfig, WorkerSecrets } from './process-config.ts'
import type { ProvisionOptions } from './setup/provision.ts'

/** The options of any command that runs workers. */
export interface WorkerSetup extends ProvisionOptions {
  dataDir: string
  logLevel: LogLevel
  slots?: number
  poolSize: number
  poolMib: number
  storeCacheMib: number
  egressOpen?: string[]
  dnsServer?: string[]
  upstreamProxy?: string
  upstreamCa?: string
}

/** Sandboxes mostly idle far below their limits, so capacity goes by what one typically uses. */
const TYPICAL_SANDBOX = 96 * MiB
export const MAX_SLOTS = 10_000

/** Starts one of `count` workers that share this machine. */
export function startWorkerChild(
  data: DataFolder,
  options: WorkerSetup,
  {
    count,
    ...own
  }: Pick<WorkerConfig, 'name' | 'builds' | 'runtimes' | 'membership' | 'statusListen' | 'drainMs'> & { count: number },
  joining: Pick<WorkerSecrets, 'joinToken' | 'trustKey'> = {},
): Child<null> {
  const slots = options.slots ?? Math.min(Math.ceil(totalmem() / TYPICAL_SANDBOX / count), MAX_SLOTS)
  const egress = { opened: options.egressOpen ?? [], dnsServers: options.dnsServer ?? [] }
  const config: WorkerConfig = {
    ...own,
    dataDir: data.root,
    slots,
    pool: { size: options.poolSize, bytes: options.poolMib * MiB },
    egress,
    logLevel: options.logLevel,
    storeCacheBytes: options.storeCacheMib * MiB,
    bootMs: options.bootSeconds * SECOND,
  }
  const extraRoots = options.upstreamCa ? [readFileSync(options.upstreamCa, 'utf8')] : []
  const trustedRoots = [...new Set([...getCACertificates('bundled'), ...getCACertificates('system'), ...extraRoots])]
  const bucket = options.store ? s3Settings(options.store, process.env) : undefined
  const secrets: WorkerSecrets = { ...joining, upstreamProxy: options.upstreamProxy, trustedRoots, bucket }
  return new Child({ name: own.name, program: 'worker', config, secrets, pidFolder: data.run, say })
}
