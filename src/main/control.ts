import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { mkdirSync } from 'node:fs'
import type { AddressInfo } from 'node:net'
import { join } from 'node:path'
import { z } from 'zod'
import { Builds } from '../builds/builds.ts'
import { CONTROL_UID } from '../channels/cluster-network.ts'
import { SocketFolder } from '../channels/socket-folder.ts'
import { FOR_GOOD, runAsChild } from '../cli/child.ts'
import type { ControlConfig, ControlSecrets } from '../cli/control-child.ts'
import { DataFolder, listeningUrl } from '../cli/data-folder.ts'
import { sandboxDomain } from '../cli/env-file.ts'
import { startLogging } from '../cli/logger.ts'
import { startMetrics } from '../cli/metrics.ts'
import { stopSignal } from '../cli/signals.ts'
import { serveStatus } from '../cli/status-server.ts'
import { sleep } from '../common/clock.ts'
import { hasCode, messageOf } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { parse } from '../common/parse.ts'
import { startReplica } from '../control/replica.ts'
import { createEdge } from '../edge/edge.ts'
import { systemClock as clock } from '../linux/clock.ts'
import { becomeUser, bindMount, mount } from '../linux/privileges.ts'
import { Router } from '../routing/router.ts'
import { loadOrCreate } from '../storage/durable-files.ts'

const STATE = '/tmp/state'
const MASTER_KEY = 'master-key.json'
const WAIT_FOR_WORKERS = 10 * SECOND

/** Its uid may not be able to reach the data folder, so its own part is mounted where it can, in private. */
function mountOwnPart(data: DataFolder): void {
  using own = new SocketFolder(data.control)
  mount('tmpfs', '/tmp', 'mode=1777')
  mkdirSync(STATE)
  bindMount(own.pathOf('.'), STATE)
}

const masterKeyIn = (data: DataFolder) =>
  loadOrCreate(join(STATE, MASTER_KEY), () => ({ key: randomBytes(32).toString('hex') }))
    .then((stored) => parse(z.object({ key: z.string() }), stored, 'key').key)
    .catch((error) => Promise.reject(new Error(`cannot use ${join(data.control, MASTER_KEY)}: ${messageOf(error)}`)))

async function listen(edge: ReturnType<typeof createEdge>, { host, port }: ControlConfig): Promise<number> {
  await once(edge.listen(port, host), 'listening').catch((error) => {
    if (hasCode(error, 'EADDRINUSE')) throw new Error(`port ${port} is in use; pass another with --port`)
    if (hasCode(error, 'EADDRNOTAVAIL')) throw new Error(`${host} is not an address of this machine`)
    throw hasCode(error, 'EACCES') ? new Error(`the server is unprivileged, and cannot use port ${port}`) : error
  })
  return (edge.address() as AddressInfo).port
}

async function start(
  config: ControlConfig,
  secrets: ControlSecrets,
  onChange: (listener: (secrets: ControlSecrets) => void) => void,
) {
  const [log, meter] = [startLogging(config.local ? 'control' : config.name, config.logLevel), startMetrics()]
  const data = config.local && new DataFolder(config.local.dataDir)
  const sockets = data && new SocketFolder(data.sockets)
  if (data) mountOwnPart(data)
  process.umask(0o077)
  if (process.getuid?.() === 0) becomeUser(CONTROL_UID)

  const database = secrets.database ?? join(STATE, 'berth.db')
  const masterKey = secrets.masterKey ?? (data ? await masterKeyIn(data) : '')
  const displaced = () => {
    log.error({}, `another replica has taken the name ${config.name}; give each its own --name`)
    process.exit(FOR_GOOD)
  }
  const replica = await startReplica(config, { ...secrets, database, masterKey }, { sockets, clock, log, displaced })
  const { control, keyring } = replica
  const router = new Router(control, { ...replica.parts, meter })
  const builds = new Builds({ ...replica.parts, ...config.builds, control, router })
  const url = () =>
    config.publicUrl ? new URL(config.publicUrl) : listeningUrl(config.host, port, Boolean(secrets.tls))

  let isStopping = false
  const patienceEnds = clock.uptime() + WAIT_FOR_WORKERS
  const hasHeardEnough = () =>
    !config.local || control.joined.size >= Math.max(config.local.workers, 1) || clock.uptime() > patienceEnds
  const edge = createEdge(
    {
      control,
      router,
      keyring,
      log,
      meter,
      builds,
      dashboard: new Promise((resolve) => {
        if (secrets.dashboard) resolve(secrets.dashboard)
        onChange((changed) => changed.dashboard && resolve(changed.dashboard))
      }),
      domain: () => sandboxDomain(url()),
      origin: () => url().origin,
      isReady: async () => hasHeardEnough() && Boolean(await control.fleet.findRoom({})),
    },
    secrets.tls,
  )
  onChange((changed) => changed.tls && 'setSecureContext' in edge && edge.setSecureContext(changed.tls))
  const port = await listen(edge, config)
  await replica.serve()
  builds.startChores()
  const isHealthy = () => !isStopping && replica.hasDatabase()
  if (config.statusListen) await serveStatus(config.statusListen, { isHealthy, metrics: () => meter.text() })

  /** Lets requests finish. With workers of its own, which end with it, it then pauses every sandbox. */
  async function shutDown(): Promise<void> {
    isStopping = true
    edge.close()
    while (!hasHeardEnough()) await sleep(clock, 20)
    await builds.abandonAll()
    if (config.local) control.lifecycle.close()
    const isIdle = () => edge.isIdle() && router.isIdle && control.lifecycle.isIdle
    for (const until = clock.uptime() + config.drainMs; !isIdle() && clock.uptime() < until; ) await sleep(clock, 20)
    if (config.local) {
      await control.caretaker.evacuate()
      await control.snapshots.sweep().catch(() => {})
    }
    await replica.leave().catch(() => {})
  }
  void stopSignal()
    .then(shutDown)
    .then(
      () => process.exit(0),
      () => process.exit(1),
    )
  return { port, cluster: keyring.clusterId }
}

await runAsChild(start, () => process.exit(1))
