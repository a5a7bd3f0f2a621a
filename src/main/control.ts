import { once } from 'node:events'
import { mkdirSync } from 'node:fs'
import type { AddressInfo } from 'node:net'
import { join } from 'node:path'
import { ClusterNetwork, CONTROL_ADDRESS, CONTROL_UID } from '../channels/cluster-network.ts'
import { ownAddresses } from '../channels/own-addresses.ts'
import { SocketFolder } from '../channels/socket-folder.ts'
import { runAsChild } from '../cli/child.ts'
import { DataFolder, listeningUrl, sandboxDomain } from '../cli/data-folder.ts'
import { startLogging } from '../cli/logger.ts'
import { startMetrics } from '../cli/metrics.ts'
import type { ControlConfig, ControlSecrets } from '../cli/process-config.ts'
import { stopSignal } from '../cli/shared.ts'
import { sleep } from '../common/clock.ts'
import { hasCode, messageOf } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { parse } from '../common/parse.ts'
import { FIRST_TENANT } from '../control/api-keys.ts'
import { certify, certifyHost, generateAuthority, generatePeerKey } from '../control/certificates.ts'
import { type ControlPlane, createControlPlane } from '../control/control-plane.ts'
import { randomId } from '../control/ids.ts'
import { generateSecrets, Secrets, Signer } from '../control/signer.ts'
import { openDatabase } from '../control/store/database.ts'
import { createEdge } from '../edge/edge.ts'
import { systemClock as clock } from '../linux/clock.ts'
import { becomeUser, bindMount, mount } from '../linux/privileges.ts'
import { Router } from '../routing/router.ts'
import { loadOrCreate, nextBoot } from '../storage/durable-files.ts'
import type { DialWorker } from '../wire/link-pool.ts'

const STATE = '/tmp/state'
const SECRETS = 'secrets.json'
const AUTHORITY = 'cluster-ca.json'
const GUEST_AUTHORITY = 'guest-ca.json'
const DRAIN = 3 * SECOND
const WAIT_FOR_WORKERS = 10 * SECOND

/** Its uid may not be able to reach the data folder, so its own part is mounted where it can, in private. */
function dropPrivileges(data: DataFolder): void {
  using own = new SocketFolder(data.control)
  mount('tmpfs', '/tmp', 'mode=1777')
  mkdirSync(STATE)
  bindMount(own.pathOf('.'), STATE)
  process.umask(0o077)
  becomeUser(CONTROL_UID)
}

async function listen(edge: ReturnType<typeof createEdge>, { host, port }: ControlConfig): Promise<number> {
  await once(edge.listen(port, host), 'listening').catch((error) => {
    if (hasCode(error, 'EADDRINUSE')) throw new Error(`port ${port} is in use; pass another with --port`)
    if (hasCode(error, 'EADDRNOTAVAIL')) throw new Error(`${host} is not an address of this machine`)
    throw hasCode(error, 'EACCES') ? new Error(`the server is unprivileged, and cannot use port ${port}`) : error
  })
  return (edge.address() as AddressInfo).port
}

/** Lets requests finish, and then pauses every sandbox. */
async function shutDown(control: ControlPlane, router: Router): Promise<void> {
  control.lifecycle.close()
  for (const until = clock.uptime() + DRAIN; !router.isIdle && clock.uptime() < until; ) await sleep(clock, 20)
  await control.caretaker.evacuate()
  await control.snapshots.sweep().catch(() => {})
  await control.timeline.flush()
}

async function start(
  config: ControlConfig,
  { tls }: ControlSecrets,
  onChange: (listener: (secrets: ControlSecrets) => void) => void,
) {
  const [log, meter] = [startLogging('control', config.logLevel), startMetrics()]
  const data = new DataFolder(config.dataDir)
  const sockets = new SocketFolder(data.sockets)
  dropPrivileges(data)

  const db = await openDatabase(join(STATE, 'berth.db'))
  const unusable = (name: string) => (error: unknown) => {
    throw new Error(`cannot use ${join(data.control, name)}: ${messageOf(error)}`)
  }
  const signer = await loadOrCreate(join(STATE, SECRETS), generateSecrets)
    .then((stored) => new Signer(parse(Secrets, stored, 'keys')))
    .catch(unusable(SECRETS))
  const clusterAuthority = await loadOrCreate(join(STATE, AUTHORITY), generateAuthority).catch(unusable(AUTHORITY))
  const guestKeys = await loadOrCreate(join(STATE, GUEST_AUTHORITY), () => generateAuthority('Berth gateway')).catch(
    unusable(GUEST_AUTHORITY),
  )
  const guestAuthority = { cert: guestKeys.cert, certify: (host: string) => certifyHost(guestKeys, host) }
  const identity = { name: 'edge', boot: await nextBoot(join(STATE, 'boot')) }
  const { key, publicKey } = await generatePeerKey()
  const credentials = { ...(await certify(clusterAuthority, { role: 'control' }, publicKey)), key }
  const network = new ClusterNetwork({ role: 'control', edge: identity }, sockets, credentials)
  const dialWorker: DialWorker = async ({ worker, address }) => {
    const link = await network.dial(address, { role: 'worker', worker })
    link.expectAnswersWithin(config.leaseMs / 3)
    return link
  }

  const parts = { db, edge: identity, signer, leaseMs: config.leaseMs, dialWorker, newId: randomId, clock, log }
  const control = createControlPlane({ ...parts, guestAuthority, ownAddresses, privatePorts: config.privatePorts })
  const router = new Router(control, { ...parts, meter })
  await control.apiKeys.register(config.operatorKeyHash, FIRST_TENANT, true)
  await control.templates.installBase({ ...config.base, env: {} }, clock.now())
  await control.snapshots.releaseHolds()

  const patienceEnds = clock.uptime() + WAIT_FOR_WORKERS
  const hasHeardEnough = () => control.joined.size >= Math.max(config.localWorkers, 1) || clock.uptime() > patienceEnds
  const edge = createEdge(
    {
      control,
      router,
      clusterAuthority,
      log,
      meter,
      domain: () => sandboxDomain(config.publicUrl ? new URL(config.publicUrl) : listeningUrl(config.host, port)),
      isReady: async () => hasHeardEnough() && Boolean(await control.fleet.choose({})),
    },
    tls,
  )
  onChange((changed) => changed.tls && 'setSecureContext' in edge && edge.setSecureContext(changed.tls))
  const port = await listen(edge, config)
  for (const address of [CONTROL_ADDRESS, ...(config.clusterListen ? [`tls://${config.clusterListen}`] : [])]) {
    await network.listen(address, (link, peer) => peer.role === 'worker' && control.serveWorker(link, peer.worker))
  }
  control.caretaker.start()

  void stopSignal().then(async () => {
    edge.close()
    while (!hasHeardEnough()) await sleep(clock, 20)
    await shutDown(control, router).catch(() => process.exit(1))
    process.exit(0)
  })
  return { port }
}

await runAsChild(start, () => process.exit(1))
