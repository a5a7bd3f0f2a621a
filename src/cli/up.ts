import { join } from 'node:path'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { generateApiKey, hashApiKey } from '../control/api-keys.ts'
import { tryLock } from '../linux/descriptors.ts'
import { Child } from './child.ts'
import { DataFolder, isLoopback, listeningUrl } from './data-folder.ts'
import type { ControlConfig, WorkerConfig } from './process-config.ts'
import { provision } from './setup/provision.ts'
import { checkMachine, meet } from './setup/requirements.ts'
import { machineSlots, say, stopSignal, type WorkerSetup } from './shared.ts'

export interface UpOptions extends WorkerSetup {
  host: string
  port: number
  workers: number
  publicUrl?: string
  behindProxy?: boolean
  clusterListen?: string
  leaseSeconds: number
  cpus: number
  memoryMib: number
  diskMib: number
}

function requireSafeAddress({ host, behindProxy, publicUrl }: UpOptions): void {
  if (isLoopback(host) || (behindProxy && publicUrl)) return
  throw new BerthError(
    'invalid_argument',
    `${host} is not a loopback address, and Berth speaks plain HTTP. Put a TLS proxy in front, and pass --behind-proxy and --public-url`,
  )
}

const forShell = (path: string) => (/^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", `'\\''`)}'`)

/** Runs a control process and its workers until a signal comes, and then pauses every sandbox. */
export async function up(options: UpOptions): Promise<void> {
  requireSafeAddress(options)
  await meet(await checkMachine(), say)
  const data = new DataFolder(options.dataDir)
  data.prepare()
  if (tryLock(join(data.run, 'lock')) === undefined) {
    throw new BerthError('unavailable', `Berth is already running on ${data.root}; stop it, or pass another --data-dir`)
  }
  const apiKey = (await data.readEnv())?.apiKey ?? generateApiKey()
  const builds = await provision(data, options, say)
  const stopped = stopSignal()
  const shared = { pidFolder: data.run, say }

  const { host, port, publicUrl, clusterListen, cpus, memoryMib, diskMib } = options
  const config: ControlConfig = {
    ...{ dataDir: data.root, host, port, publicUrl, clusterListen },
    ...{ leaseMs: options.leaseSeconds * SECOND, localWorkers: options.workers, operatorKeyHash: hashApiKey(apiKey) },
    base: { image: builds.image, resources: { cpus, memoryMiB: memoryMib, diskMiB: diskMib } },
  }
  const wrapper = ['unshare', '--mount', '--propagation=slave', '--']
  const control = new Child<{ port: number }>({ ...shared, name: 'control', program: 'control', config, wrapper })
  // If the system chose the port, a restarted control process must get the same one.
  config.port = (await control.ready()).port
  const url = publicUrl ? new URL(publicUrl) : listeningUrl(host, config.port)
  await data.writeEnv(url, apiKey)

  const slots = options.slots ?? Math.ceil(machineSlots() / Math.max(options.workers, 1))
  const workers = Array.from({ length: options.workers }, (_, index) => {
    const config: WorkerConfig = { dataDir: data.root, name: `w${index + 1}`, slots, builds }
    return new Child({ ...shared, name: config.name, program: 'worker', config })
  })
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
