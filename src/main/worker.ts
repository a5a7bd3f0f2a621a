import { mkdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { ClusterNetwork, CONTROL_ADDRESS } from '../channels/cluster-network.ts'
import { SocketFolder } from '../channels/socket-folder.ts'
import { runAsChild } from '../cli/child.ts'
import { DataFolder } from '../cli/data-folder.ts'
import { startLogging } from '../cli/logger.ts'
import type { WorkerConfig } from '../cli/process-config.ts'
import { WorkerId } from '../identity/execution.ts'
import { systemClock as clock } from '../linux/clock.ts'
import { tryLock } from '../linux/descriptors.ts'
import { gvisor } from '../runtimes/gvisor/gvisor.ts'
import { Artifacts } from '../storage/artifacts.ts'
import { nextBoot } from '../storage/durable-files.ts'
import { SnapshotStore } from '../storage/snapshot-store.ts'
import { LocalHost } from '../worker/machine/local-host.ts'
import { RecordFolder } from '../worker/records.ts'
import { startWorker } from '../worker/worker.ts'

let worker: Awaited<ReturnType<typeof startWorker>> | undefined

/** Its guests outlive it, for the next start to adopt. */
async function exit(code: number): Promise<void> {
  worker?.lease.stop()
  await worker?.manager.settle()
  process.exit(code)
}

async function start({ dataDir, name, slots, builds, network: addresses }: WorkerConfig): Promise<void> {
  const log = startLogging(name)
  const data = new DataFolder(dataDir)
  const folder = data.worker(name)
  mkdirSync(folder, { recursive: true, mode: 0o700 })
  if (tryLock(join(folder, 'lock')) === undefined) throw new Error(`a worker named ${name} is already running`)

  const id = WorkerId.parse(name)
  const credentials = addresses && JSON.parse(readFileSync(data.workerCredentials(name), 'utf8'))
  const network = new ClusterNetwork({ role: 'worker', worker: id }, new SocketFolder(data.sockets), credentials)
  const artifacts = new Artifacts(data.artifacts)
  const store = new SnapshotStore(data.snapshots)
  const bridge = {
    bun: join(artifacts.folder(builds.bun, 'Bun'), 'bun'),
    script: join(artifacts.folder(builds.bridge, 'bridge'), 'bridge.js'),
  }

  worker = await startWorker({
    ...{ slots, clock, log, runtime: gvisor.name, snapshots: store },
    placement: { worker: id, boot: await nextBoot(join(folder, 'boot')), substrate: 'direct' },
    host: new LocalHost({ folder: join(folder, 'executions'), runtime: gvisor, builds, bridge, artifacts, store }),
    records: new RecordFolder(join(folder, 'records')),
    dialControl: () => network.dial(addresses ? `tls://${addresses.control}` : CONTROL_ADDRESS, { role: 'control' }),
    listen: (accept) =>
      network.listen(addresses ? `tls://${addresses.listen}` : `unix:${name}.sock`, (link, peer) => {
        if (peer.role === 'control') accept(link, peer.edge)
      }),
  })
  process.on('SIGTERM', () =>
    worker?.lease.leave().then(
      () => exit(0),
      () => exit(1),
    ),
  )
}

await runAsChild(start, () => exit(0))
