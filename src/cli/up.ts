import { join } from 'node:path'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { generateApiKey, hashApiKey } from '../control/api-keys.ts'
import { tryLock } from '../linux/descriptors.ts'
import { Child } from './child.ts'
import { DataFolder, isLoopback, listeningUrl } from './data-folder.ts'
import type { ControlConfig, ControlSecrets } from './process-config.ts'
import { provision } from './setup/provision.ts'
import { checkMachine, meet } from './setup/requirements.ts'
import { say, stopSignal } from './shared.ts'
import { readTlsFiles, watchTlsFiles } from './tls-files.ts'
import { startWorkerChild, type WorkerSetup } from './worker-child.ts'

export interface UpOptions extends WorkerSetup {
  host: string
  port: number
  workers: number
  publicUrl?: string
  behindProxy?: boolean
  tlsCert?: string
  tlsKey?: string
  privatePorts?: boolean
  clusterListen?: string
  leaseSeconds: number
  cpus: number
  memoryMib: number
  diskMib: number
}

function requireSafeAddress({ host, behindProxy, publicUrl, tlsCert, tlsKey }: UpOptions): void {
  if (!tlsCert !== !tlsKey) throw new BerthError('invalid_argument', '--tls-cert and --tls-key go together')
  if (isLoopback(host) || ((behindProxy || tlsCert) && publicUrl)) return
  throw new BerthError(
    'invalid_argument',
    `${host} is not a loopback address, so it needs --public-url, and either --tls-cert and --tls-key or a TLS proxy in front and --behind-proxy`,
  )
}

const forShell = (path: string) => (/^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", `'\\''`)}'`)

/** Runs a control process and its workers until a signal comes, and then pauses every sandbox. */
export async function up(options: UpOptions): Promise<void> {
  requireSafeAddress(options)
  const tlsPaths = options.tlsCert && options.tlsKey ? { cert: options.tlsCert, key: options.tlsKey } : undefined
  const secrets: ControlSecrets = { tls: tlsPaths && readTlsFiles(tlsPaths) }
  await meet(await checkMachine(), say)
  const data = new DataFolder(options.dataDir)
  data.prepare()
  if (tryLock(join(data.run, 'lock')) === undefined) {
    throw new BerthError('unavailable', `Berth is already running on ${data.root}; stop it, or pass another --data-dir`)
  }
  const apiKey = (await data.readEnv())?.apiKey ?? generateApiKey()
  const { builds, runtimes } = await provision(data, options, say)
  const stopped = stopSignal()

  const { host, port, publicUrl, clusterListen, privatePorts, cpus, memoryMib, diskMib } = options
  const config: ControlConfig = {
    dataDir: data.root,
    host,
    port,
    publicUrl,
    clusterListen,
    privatePorts,
    leaseMs: options.leaseSeconds * SECOND,
    logLevel: options.logLevel,
    localWorkers: options.workers,
    operatorKeyHash: hashApiKey(apiKey),
    base: { image: builds.image, resources: { cpus, memoryMiB: memoryMib, diskMiB: diskMib } },
  }
  const wrapper = ['unshare', '--mount', '--propagation=slave', '--']
  const control = new Child<{ port: number }>({
    name: 'control',
    program: 'control',
    config,
    secrets,
    wrapper,
    pidFolder: data.run,
    say,
  })
  if (tlsPaths && secrets.tls)
    watchTlsFiles(tlsPaths, secrets.tls, (tls) => control.changeSecrets({ tls } satisfies ControlSecrets), say)
  // If the system chose the port, a restarted control process must get the same one.
  config.port = (await control.ready()).port
  const url = publicUrl ? new URL(publicUrl) : listeningUrl(host, config.port, Boolean(tlsPaths))
  await data.writeEnv(url, apiKey)

  const count = options.workers
  const workers = Array.from({ length: count }, (_, index) =>
    startWorkerChild(data, options, { name: `w${index + 1}`, builds, runtimes, count }),
  )
  await Promise.all(workers.map((worker) => worker.ready())).catch(async (error) => {
    // The next start must not find them still holding their locks and the port.
    await Promise.all([control, ...workers].map((child) => child.stop('hang up')))
    throw error
  })
  say(`Berth is serving at ${url.origin}. To point E2B's clients at it:\n  . ${forShell(data.envFile)}`)

  await stopped
  say('Pausing sandboxes; they resume on access after the next start')
  const code = await control.stop('SIGTERM')
  await Promise.all(workers.map((worker) => worker.stop('hang up')))
  if (code !== 0) {
    throw new BerthError(
      'unavailable',
      'some sandboxes could not be paused. They stay frozen in memory until the next start',
    )
  }
}
