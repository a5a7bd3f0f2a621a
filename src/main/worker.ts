import { randomUUID } from 'node:crypto'
import { mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { ClusterNetwork, CONTROL_ADDRESS } from '../channels/cluster-network.ts'
import { ownAddresses } from '../channels/own-addresses.ts'
import { SocketFolder } from '../channels/socket-folder.ts'
import { runAsChild } from '../cli/child.ts'
import { DataFolder } from '../cli/data-folder.ts'
import { startLogging } from '../cli/logger.ts'
import { startMetrics } from '../cli/metrics.ts'
import type { WorkerConfig, WorkerSecrets } from '../cli/process-config.ts'
import { serveStatus } from '../cli/status-server.ts'
import { messageOf } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import { substrateOf, WorkerId } from '../identity/execution.ts'
import { systemClock as clock } from '../linux/clock.ts'
import { tryLock } from '../linux/descriptors.ts'
import { firecracker } from '../runtimes/firecracker/firecracker.ts'
import { gvisor } from '../runtimes/gvisor/gvisor.ts'
import { loadOrCreate, nextBoot } from '../storage/durable-files.ts'
import { LocalCache } from '../storage/local-cache.ts'
import { storeInBucket, storeInFolder } from '../storage/store.ts'
import { ClosedRanges } from '../worker/egress/closed-ranges.ts'
import { Dialer } from '../worker/egress/dialer.ts'
import { BootSnapshots } from '../worker/machine/boot-snapshots.ts'
import { LocalHost } from '../worker/machine/local-host.ts'
import { Membership } from '../worker/membership.ts'
import { RecordFolder } from '../worker/records.ts'
import { startWorker } from '../worker/worker.ts'

const RUNTIMES = { firecracker, gvisor }

let host: LocalHost | undefined
let worker: Awaited<ReturnType<typeof startWorker>> | undefined

/** Its sandboxes' guests outlive it, for the next start to adopt. */
async function exit(code: number): Promise<void> {
  worker?.lease.stop()
  await Promise.all([worker?.manager.settle(), host?.close()])
  process.exit(code)
}

/** How it reaches the control plane, and is reached. */
interface Cluster {
  cluster: string
  network: ClusterNetwork
  listen: string
  control(): string
  /** The addresses behind `control`, which may be a load balancer's. */
  controlHosts: string[]
  podUid?: string
  lastBoot?: number
}

async function connect(
  id: WorkerId,
  { membership, dataDir }: WorkerConfig,
  secrets: WorkerSecrets,
  log: Log,
): Promise<Cluster> {
  if ('cluster' in membership) {
    const network = new ClusterNetwork(
      { role: 'worker', worker: id },
      new SocketFolder(new DataFolder(dataDir).sockets),
    )
    return { ...membership, network, listen: `unix:${id}.sock`, control: () => CONTROL_ADDRESS, controlHosts: [] }
  }
  const member = new Membership({ ...membership, ...secrets, worker: id }, clock, log)
  const { ca, cert, key, lifeMs, ...joined } = await member.join()
  const network = new ClusterNetwork({ role: 'worker', worker: id, podUid: joined.podUid }, undefined, {
    ca,
    cert,
    key,
  })
  void member.keepRenewing(lifeMs, (credentials) => network.renew(credentials))
  const listen = `tls://${membership.listen}`
  return { ...joined, network, listen, control: () => member.nextAddress(), controlHosts: await member.controlHosts() }
}

async function start(config: WorkerConfig, secrets: WorkerSecrets): Promise<void> {
  const { dataDir, name, slots, builds, bootMs } = config
  const [first, ...others] = config.runtimes
  const [log, meter] = [startLogging(name, config.logLevel), startMetrics()]
  const data = new DataFolder(dataDir)
  const folder = data.worker(name)
  mkdirSync(folder, { recursive: true, mode: 0o700 })
  if (tryLock(join(folder, 'lock')) === undefined) throw new Error(`a worker named ${name} is already running`)

  const id = WorkerId.parse(name)
  const cluster = await connect(id, config, secrets, log)
  const { network, podUid } = cluster
  const store = secrets.bucket
    ? storeInBucket(data, secrets.bucket, new LocalCache(join(folder, 'cache'), config.storeCacheBytes))
    : storeInFolder(data)
  const { artifacts } = store
  const closed = new ClosedRanges(config.egress.opened, () => [...cluster.controlHosts, ...ownAddresses()])
  const dialer = new Dialer({
    closed,
    dnsServers: config.egress.dnsServers,
    upstreamProxy: URL.parse(secrets.upstreamProxy ?? '') ?? undefined,
    trustedRoots: secrets.trustedRoots,
  })
  const bridge = {
    bun: join(artifacts.folder(builds.bun, 'Bun'), 'bun'),
    script: join(artifacts.folder(builds.bridge, 'bridge'), 'bridge.js'),
  }

  host = new LocalHost({
    folder: data.executions(name),
    runtimes: { offered: [RUNTIMES[first], ...others.map((name) => RUNTIMES[name])], known: Object.values(RUNTIMES) },
    boots: new BootSnapshots(data.boots, { artifacts, bootMs }),
    bootMs,
    builds,
    bridge,
    artifacts,
    fetched: store.fetched,
    store: store.snapshots,
    dialer,
    poolFolder: data.pool(name),
    pool: config.pool,
    log,
    meter,
  })
  worker = await startWorker({
    slots,
    clock,
    log,
    meter,
    snapshots: store.snapshots,
    builds: store,
    closed,
    generations: store.generations,
    placement: {
      worker: id,
      boot: await nextBoot(join(folder, 'boot'), cluster.lastBoot),
      substrate: substrateOf(podUid),
      podUid,
    },
    premises: {
      home: await loadOrCreate(join(folder, 'home.json'), randomUUID),
      store: await store.claim(cluster.cluster),
      baseImage: builds.image,
    },
    host,
    records: new RecordFolder(join(folder, 'records')),
    dialControl: () => network.dial(cluster.control(), { role: 'control' }),
    listen: (accept) =>
      network.listen(cluster.listen, (link, peer) => {
        if (peer.role === 'control') accept(link, peer.edge)
      }),
  })
  const running = worker
  if (config.statusListen)
    await serveStatus(config.statusListen, { isHealthy: () => running.lease.isHeld, metrics: () => meter.text() })
  // Under `berth up`, a control process that is being restarted is no reason to fail.
  const joined = running.lease.joined
  if ('control' in config.membership) await joined
  else joined.catch((error) => log.error({ reason: messageOf(error) }, 'the control plane refuses this worker'))
  process.on('SIGTERM', () =>
    running.leave(config.drainMs ?? 0).then(
      () => exit(0),
      () => exit(1),
    ),
  )
}

await runAsChild(start, () => exit(0))
