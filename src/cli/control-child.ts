import type { BuildSettings } from '../builds/parts.ts'
import type { KeyPair } from '../channels/cluster-network.ts'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { hashApiKey } from '../control/api-keys.ts'
import type { ReplicaSecrets, ReplicaSettings } from '../control/replica.ts'
import type { DashboardFiles } from '../edge/dashboard.ts'
import { Child } from './child.ts'
import { listeningUrl } from './data-folder.ts'
import { isLoopback } from './env-file.ts'
import type { LogLevel } from './logger.ts'
import { say } from './output.ts'
import { databaseUrl, secret } from './secrets.ts'
import { bundle } from './setup/programs.ts'
import { readTlsFiles, watchTlsFiles } from './tls-files.ts'

/** The options of any command that runs a control process. */
export interface ControlSetup {
  host: string
  port: number
  publicUrl?: string
  behindProxy?: boolean
  tlsCert?: string
  tlsKey?: string
  privatePorts?: boolean
  clusterListen?: string
  workerAccount?: string
  statusListen?: string
  logLevel: LogLevel
  certificateSeconds: number
  leaseSeconds: number
  cpus: number
  memoryMib: number
  diskMib: number
  maxCpus: number
  maxMemoryMib: number
  maxDiskMib: number
  buildStoreMib: number
  localRegistry?: number
  pipIndexUrl?: string
}

export interface ControlConfig extends ReplicaSettings {
  host: string
  port: number
  publicUrl?: string
  statusListen?: string
  logLevel: LogLevel
  builds: BuildSettings
  /** How long requests have to finish when it stops. */
  drainMs: number
  /** Under `berth up`: the data folder, and how many workers to hear from before reporting health. */
  local?: { dataDir: string; workers: number }
}

/** Under `berth up`, the database and the master key are in the data folder by default. */
export interface ControlSecrets extends Partial<ReplicaSecrets> {
  tls?: KeyPair
  /** No secret, but too large for an argument. It follows the start. */
  dashboard?: DashboardFiles
}

/** Refuses unsafe or missing settings, before anything is touched. */
export function controlSecrets({
  host,
  behindProxy,
  publicUrl,
  tlsCert,
  tlsKey,
  clusterListen,
}: ControlSetup): ControlSecrets {
  if (!tlsCert !== !tlsKey) throw new BerthError('invalid_argument', '--tls-cert and --tls-key go together')
  if (!isLoopback(host) && !((behindProxy || tlsCert) && publicUrl)) {
    throw new BerthError(
      'invalid_argument',
      `${host} is not a loopback address, so it needs --public-url, and either --tls-cert and --tls-key or a TLS proxy in front and --behind-proxy`,
    )
  }
  return {
    tls: tlsCert && tlsKey ? readTlsFiles({ cert: tlsCert, key: tlsKey }) : undefined,
    database: databaseUrl(),
    masterKey: secret('BERTH_MASTER_KEY'),
    joinToken: secret('BERTH_JOIN_TOKEN', clusterListen && 'workers join with it'),
  }
}

type Role = Pick<ControlConfig, 'name' | 'drainMs' | 'sweepMs' | 'local'> & { apiKey: string; pidFolder?: string }

/** Resolves once it serves. */
export async function startControlChild(
  options: ControlSetup,
  secrets: ControlSecrets,
  { apiKey, pidFolder, ...role }: Role,
) {
  const { host, port, publicUrl, clusterListen, workerAccount, statusListen, privatePorts, tlsCert, tlsKey } = options
  const config: ControlConfig = {
    ...role,
    host,
    port,
    publicUrl,
    clusterListen,
    workerAccount,
    statusListen,
    privatePorts,
    logLevel: options.logLevel,
    leaseMs: options.leaseSeconds * SECOND,
    certificateMs: options.certificateSeconds * SECOND,
    operatorKeyHash: hashApiKey(apiKey),
    baseResources: { cpus: options.cpus, memoryMiB: options.memoryMib, diskMiB: options.diskMib },
    builds: {
      maxResources: { cpus: options.maxCpus, memoryMiB: options.maxMemoryMib, diskMiB: options.maxDiskMib },
      storeMiB: options.buildStoreMib,
      localRegistry: options.localRegistry,
      pipIndexUrl: options.pipIndexUrl,
      interpreterBuild: Bun.hash(await bundle('interpreter')).toString(16),
    },
  }
  const wrapper = role.local && ['unshare', '--mount', '--propagation=slave', '--']
  const child = new Child<{ port: number; cluster: string }>({
    name: 'control',
    program: 'control',
    config,
    secrets,
    wrapper,
    pidFolder,
    say,
  })
  if (tlsCert && tlsKey && secrets.tls) {
    watchTlsFiles({ cert: tlsCert, key: tlsKey }, secrets.tls, (tls) => child.changeSecrets({ tls }), say)
  }
  const ready = await child.ready()
  // If the system chose the port, a restarted control process must get the same one.
  config.port = ready.port
  return {
    child,
    cluster: ready.cluster,
    url: publicUrl ? new URL(publicUrl) : listeningUrl(host, ready.port, Boolean(secrets.tls)),
  }
}
