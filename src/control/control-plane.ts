import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import { type EdgeIdentity, substrateOf, type WorkerId } from '../identity/execution.ts'
import { type ControlService, controlCalls, type Renewal, type Resources } from '../wire/cluster-calls.ts'
import { serve } from '../wire/contract.ts'
import type { Link } from '../wire/link.ts'
import type { DialWorker } from '../wire/link-pool.ts'
import { Rpc } from '../wire/rpc.ts'
import { ApiKeys } from './api-keys.ts'
import { Authority } from './authority.ts'
import { Caretaker } from './caretaker.ts'
import { ClusterAddresses } from './cluster-addresses.ts'
import { Fleet } from './fleet.ts'
import type { Keyring } from './keyring.ts'
import { Ledger } from './lifecycle/ledger.ts'
import { Lifecycle } from './lifecycle/lifecycle.ts'
import { type GuestAuthority, Networks } from './networks.ts'
import { ownerName, type Replicas } from './replicas.ts'
import { RequestRates } from './request-rates.ts'
import type { Signer } from './signer.ts'
import { Snapshots } from './snapshots.ts'
import type { Database } from './store/schema.ts'
import { settleSetting } from './store/settings.ts'
import { Templates } from './templates.ts'
import { Timeline } from './timeline.ts'
import { Vault } from './vault.ts'

interface ControlParts {
  db: Database
  edge: EdgeIdentity
  signer: Signer
  guestAuthority: GuestAuthority
  privatePorts?: boolean
  leaseMs: number
  dialWorker: DialWorker
  replicas: Pick<Replicas, 'isAlive'>
  keyring: Pick<Keyring, 'surpass'>
  /** The size of a sandbox made from `base`. */
  baseResources: Resources
  sweepMs: number
  newId(): string
  clock: Clock
  log: Log
}

type WorkerPeer = { worker: WorkerId; podUid?: string }

export type ControlPlane = ReturnType<typeof createControlPlane>

export function createControlPlane(parts: ControlParts) {
  const { db, signer, leaseMs, newId, clock } = parts
  const fleet = new Fleet(db, clock, leaseMs, parts.dialWorker)
  const ledger = new Ledger(db, clock, ownerName(parts.edge))
  const vault = new Vault(db, signer, clock, newId)
  const networks = new Networks(db, signer, vault, parts.guestAuthority, clock)
  const lifecycle = new Lifecycle(db, ledger, fleet, clock, newId, networks, parts.replicas)
  const templates = new Templates(db)
  const snapshots = new Snapshots(db, lifecycle, templates, fleet, clock, newId, ledger.owner)
  const rates = new RequestRates(clock)
  const apiKeys = new ApiKeys(db, clock, rates)
  const timeline = new Timeline(db, clock)
  const authority = new Authority({ ...parts, apiKeys, fleet, lifecycle })
  const caretaker = new Caretaker({ ...parts, lifecycle, snapshots, fleet, timeline })
  const addresses = new ClusterAddresses(db, clock)
  /** The workers that this process has heard from. */
  const joined = new Set<WorkerId>()

  /** With another store, a worker could restore nobody else's snapshots. */
  async function welcome({ store, baseImage }: Renewal['premises'], tx: Database): Promise<void> {
    if ((await settleSetting(tx, 'store', async () => store)) !== store) {
      throw new BerthError(
        'invalid_argument',
        "this worker's store is not the one that the cluster uses; check --store",
      )
    }
    await templates.installBase({ image: baseImage, resources: parts.baseResources }, clock.now(), tx)
  }

  const serviceFor = ({ worker, podUid }: WorkerPeer): ControlService => ({
    async renew(renewal) {
      const { placement } = renewal
      if (placement.worker !== worker || placement.podUid !== podUid || placement.substrate !== substrateOf(podUid)) {
        throw new BerthError('permission_denied', `this link is ${worker}'s, and not that placement's`)
      }
      await parts.keyring.surpass(renewal.keyVersions.own)
      const placed = await fleet.renew(renewal, (tx) => welcome(renewal.premises, tx))
      const well = new Map(renewal.well.map((resident) => [resident.sandbox, resident]))
      for (const { sandbox, generation, activation, boot } of placed) {
        const held = well.get(sandbox)
        const agrees = boot === placement.boot && held?.generation === generation && held.activation <= activation
        if (!agrees) caretaker.suspect(sandbox)
      }
      const own = new Set(placed.map(({ sandbox }) => sandbox))
      for (const { sandbox, kind, detail } of renewal.notices)
        if (own.has(sandbox)) timeline.note(sandbox, kind, detail)
      joined.add(worker)
      return {
        leaseMs,
        keys: signer.bundle,
        warmth: {
          base: { image: renewal.premises.baseImage, resources: parts.baseResources },
          caCertificate: parts.guestAuthority.cert,
        },
        cluster: await addresses.changedFrom(renewal.machine.clusterDigest),
        placed: placed.map(({ sandbox, generation }) => ({ sandbox, generation })),
      }
    },
    injection: ({ host, ...resident }) => networks.injection(worker, resident, host),
    async leave({ boot }) {
      const known = (await fleet.get(worker)).placement.boot
      if (boot < known) throw new BerthError('wrong_state', `a later start of ${worker} has joined`)
      if (boot > known) throw new BerthError('unavailable', `this start of ${worker} has no lease yet`)
      await caretaker.evacuate(worker)
      return {}
    },
  })

  /** Serves a link whose peer has proved to be that worker. */
  function serveWorker(link: Link, peer: WorkerPeer): void {
    const rpc = new Rpc(link, serve(controlCalls, serviceFor(peer)))
    link.onFrame = (frame) => void rpc.receive(frame)
    link.onClose = (reason) => rpc.close(reason)
  }

  return {
    db,
    fleet,
    ledger,
    lifecycle,
    templates,
    snapshots,
    apiKeys,
    rates,
    vault,
    networks,
    timeline,
    authority,
    caretaker,
    joined,
    serveWorker,
  }
}
