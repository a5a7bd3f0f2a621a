import { lookup } from 'node:dns/promises'
import { mkdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { ClusterNetwork, CONTROL_ADDRESS } from '../channels/cluster-network.ts'
import { ownAddresses } from '../channels/own-addresses.ts'
import { SocketFolder } from '../channels/socket-folder.ts'
import { runAsChild } from '../cli/child.ts'
import { DataFolder } from '../cli/data-folder.ts'
import { startLogging } from '../cli/logger.ts'
import { startMetrics } from '../cli/metrics.ts'
import type { WorkerConfig, WorkerSecrets } from '../cli/process-config.ts'
import { WorkerId } from '../identity/execution.ts'
import { systemClock as clock } from '../linux/clock.ts'
import { tryLock } from '../linux/descriptors.ts'
import { firecracker } from '../runtimes/firecracker/firecracker.ts'
import { gvisor } from '../runtimes/gvisor/gvisor.ts'
import { nextBoot } from '../storage/durable-files.ts'
import { LocalCache } from '../storage/local-cache.ts'
import { storeInBucket, storeInFolder } from '../storage/store.ts'
import { ClosedRanges } from '../worker/egress/closed-ranges.ts'
import { Dialer } from '../worker/egress/dialer.ts'
import { BootSnapshots } from '../worker/machine/boot-snapshots.ts'
import { LocalHost } from '../worker/machine/local-host.ts'
import { RecordFolder } from '../worker/records.ts'
import { startWorker } from '../worker/worker.ts'

const RUNTIMES = { firecracker, gvisor }

let worker: Awaited<ReturnType<typeof startWorker>> | undefined

/** Its guests outlive it, for the next start to adopt. */
async function exit(code: number): Promise<void> {
  worker?.lease.stop()
  await worker?.manager.settle()
  process.exit(code)
}

/** Its machine's addresses, and those at which it finds the control plane, which may be a load balancer's. */
async function closedRanges({ egress, network }: WorkerConfig): Promise<ClosedRanges> {
  const host = network && new URL(`tls://${network.control}`).hostname.replace(/^\[|\]$/g, '')
  const control = (host ? await lookup(host, { all: true }) : []).map(({ address }) => address)
  return new ClosedRanges(egress.opened, () => [...control, ...ownAddresses()])
}

async function start(config: WorkerConfig, secrets: WorkerSecrets): Promise<void> {
  const { dataDir, name, slots, builds, bootMs, network: addresses } = config
  const [first, ...others] = config.runtimes
  const log = startLogging(name, config.logLevel)
  const data = new DataFolder(dataDir)
  const folder = data.worker(name)
  mkdirSync(folder, { recursive: true, mode: 0o700 })
  if (tryLock(join(folder, 'lock')) === undefined) throw new Error(`a worker named ${name} is already running`)

  const id = WorkerId.parse(name)
  const credentials = addresses && JSON.parse(readFileSync(data.workerCredentials(name), 'utf8'))
  const network = new ClusterNetwork({ role: 'worker', worker: id }, new SocketFolder(data.sockets), credentials)
  const store = secrets.bucket
    ? storeInBucket(data, secrets.bucket, new LocalCache(join(folder, 'cache'), config.storeCacheBytes))
    : storeInFolder(data)
  const { artifacts } = store
  const closed = await closedRanges(config)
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

  worker = await startWorker({
    slots,
    clock,
    log,
    meter: startMetrics(),
    snapshots: store.snapshots,
    closed,
    placement: { worker: id, boot: await nextBoot(join(folder, 'boot')), substrate: 'direct' },
    host: new LocalHost({
      folder: join(folder, 'executions'),
      runtimes: { offered: [RUNTIMES[first], ...others.map((name) => RUNTIMES[name])], known: Object.values(RUNTIMES) },
      boots: new BootSnapshots(data.boots, { artifacts, bootMs }),
      bootMs,
      builds,
      bridge,
      artifacts,
      fetched: store.fetched,
      store: store.snapshots,
      dialer,
    }),
    records: new RecordFolder(join(folder, 'records')),
    dialControl: () => network.dial(addresses ? `tls://${addresses.control}` : CONTROL_ADDRESS, { role: 'control' }),
    listen: (accept) =>
      network.listen(addresses ? `tls://${addresses.listen}` : `unix:${name}.sock`, (link, peer) => {
        if (peer.role === 'control') accept(link, peer.edge)
      }),
  })
  process.on('SIGTERM', () =>
    worker?.lease
      .control()
      .then((control) => control.leave({}))
      .then(
        () => exit(0),
        () => exit(1),
      ),
  )
}

await runAsChild(start, () => exit(0))
