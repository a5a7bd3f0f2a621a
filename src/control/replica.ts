import { ClusterNetwork, CONTROL_ADDRESS } from '../channels/cluster-network.ts'
import { ownAddresses } from '../channels/own-addresses.ts'
import { generatePeerKey } from '../channels/peer-keys.ts'
import type { SocketFolder } from '../channels/socket-folder.ts'
import type { Clock } from '../common/clock.ts'
import { SECOND } from '../common/limits.ts'
import type { Log } from '../common/log.ts'
import type { Resources } from '../wire/cluster-calls.ts'
import type { DialWorker } from '../wire/link-pool.ts'
import { FIRST_KEY } from './api-keys.ts'
import { certify, certifyHost } from './certificates.ts'
import { startChore } from './chores.ts'
import { createControlPlane } from './control-plane.ts'
import { randomId } from './ids.ts'
import { serveJoins } from './joining.ts'
import { Keyring } from './keyring.ts'
import { podReviewer } from './pod-identity.ts'
import { Replicas } from './replicas.ts'
import { openDatabase } from './store/database.ts'
import { isPostgres } from './store/postgres.ts'

export interface ReplicaSettings {
  name: string
  leaseMs: number
  privatePorts?: boolean
  operatorKeyHash: string
  baseResources: Resources
  /** Where workers on other hosts or networks join, as HOST:PORT. */
  clusterListen?: string
  /** The service account whose pods may join, as NAMESPACE:NAME. */
  workerAccount?: string
  certificateMs: number
  sweepMs: number
}

export interface ReplicaSecrets {
  /** A SQLite file, or a postgres:// URL. */
  database: string
  masterKey: string
  joinToken?: string
}

interface Surroundings {
  /** For workers on this machine. */
  sockets?: SocketFolder
  clock: Clock
  log: Log
  /** A later replica has taken this one's name, and guests will no longer hear this one. */
  displaced(): void
}

const POLL_EVERY = 25

/** Puts one run of the control plane together on its database. It takes no calls until `serve`. */
export async function startReplica(settings: ReplicaSettings, secrets: ReplicaSecrets, around: Surroundings) {
  const [{ leaseMs, certificateMs }, { clock, log }] = [settings, around]
  const hasPeers = isPostgres(secrets.database)
  const db = await openDatabase(secrets.database)
  const keyring = await Keyring.open(db, secrets.masterKey, clock)
  const replicas = await Replicas.join(db, clock, settings.name, hasPeers ? SECOND : leaseMs / 3)
  const [edge, { signer }, { clusterAuthority, guestAuthority }] = [replicas.self, keyring, keyring.keys]

  const credentials = async () => {
    const { key, publicKey } = generatePeerKey()
    return { ...(await certify(clusterAuthority, { role: 'control' }, publicKey, certificateMs)), key }
  }
  const network = new ClusterNetwork({ role: 'control', edge }, around.sockets, await credentials())
  const dialWorker: DialWorker = async ({ worker, address }) => {
    const link = await network.dial(address, { role: 'worker', worker })
    link.expectAnswersWithin(leaseMs / 3)
    return link
  }
  const parts = { ...settings, db, edge, signer, keyring, replicas, dialWorker, newId: randomId, clock, log }
  const control = createControlPlane({
    ...parts,
    guestAuthority: { cert: guestAuthority.cert, certify: (host) => certifyHost(guestAuthority, host) },
  })

  let answeredAt = 0
  async function beat(): Promise<void> {
    await keyring.advance()
    if (!(await replicas.beat({ addresses: ownAddresses(), keyVersion: signer.bundle.version }))) around.displaced()
    answeredAt = clock.uptime()
  }
  await beat()
  const stopBeating = startChore(around, 'reach the database', replicas.beatMs, beat)
  await control.apiKeys.add(settings.operatorKeyHash, FIRST_KEY)
  await control.templates.installBase({ resources: settings.baseResources }, clock.now())

  async function serve(): Promise<void> {
    const { clusterListen, workerAccount } = settings
    const { joinToken } = secrets
    const reviewPod = workerAccount ? podReviewer(workerAccount) : undefined
    const joins = joinToken
      ? serveJoins({ joinToken, reviewPod, certificateMs, keyring, fleet: control.fleet })
      : undefined
    for (const address of [around.sockets && CONTROL_ADDRESS, clusterListen && `tls://${clusterListen}`]) {
      if (address)
        await network.listen(address, (link, peer) => peer.role === 'worker' && control.serveWorker(link, peer), joins)
    }
    control.caretaker.start()
    startChore(around, 'renew its certificate', certificateMs / 3, async () => network.renew(await credentials()))
    if (hasPeers) startChore(around, "follow other replicas' changes", POLL_EVERY, () => control.ledger.poll())
  }

  return {
    control,
    keyring,
    parts,
    serve,
    hasDatabase: () => clock.uptime() - answeredAt < 4 * replicas.beatMs,
    async leave() {
      stopBeating()
      await control.timeline.flush()
      await replicas.leave()
    },
  }
}
