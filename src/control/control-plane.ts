import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import type { EdgeIdentity, WorkerId } from '../identity/execution.ts'
import { type ControlService, controlCalls } from '../wire/cluster-calls.ts'
import { serve } from '../wire/contract.ts'
import type { Link } from '../wire/link.ts'
import type { DialWorker } from '../wire/link-pool.ts'
import { Rpc } from '../wire/rpc.ts'
import { ApiKeys } from './api-keys.ts'
import { Authority } from './authority.ts'
import { Caretaker } from './caretaker.ts'
import { ClusterAddresses } from './cluster-addresses.ts'
import { Fleet } from './fleet.ts'
import { Ledger } from './lifecycle/ledger.ts'
import { Lifecycle } from './lifecycle/lifecycle.ts'
import { type GuestAuthority, Networks } from './networks.ts'
import { RequestRates } from './request-rates.ts'
import type { Signer } from './signer.ts'
import { Snapshots } from './snapshots.ts'
import type { Database } from './store/schema.ts'
import { Templates } from './templates.ts'
import { Timeline } from './timeline.ts'
import { Vault } from './vault.ts'

export interface ControlParts {
  db: Database
  edge: EdgeIdentity
  signer: Signer
  guestAuthority: GuestAuthority
  privatePorts?: boolean
  leaseMs: number
  dialWorker: DialWorker
  ownAddresses(): string[]
  newId(): string
  clock: Clock
  log: Log
}

export type ControlPlane = ReturnType<typeof createControlPlane>

export function createControlPlane(parts: ControlParts) {
  const { db, signer, leaseMs, newId, clock } = parts
  const fleet = new Fleet(db, clock, leaseMs, parts.dialWorker)
  const ledger = new Ledger(db, clock)
  const vault = new Vault(db, signer, clock, newId)
  const networks = new Networks(db, signer, vault, parts.guestAuthority, clock)
  const lifecycle = new Lifecycle(db, ledger, fleet, clock, newId, networks)
  const templates = new Templates(db)
  const snapshots = new Snapshots(db, lifecycle, templates, fleet, clock, newId)
  const rates = new RequestRates(clock)
  const apiKeys = new ApiKeys(db, clock, rates)
  const timeline = new Timeline(db, clock)
  const authority = new Authority({ ...parts, apiKeys, fleet, lifecycle })
  const caretaker = new Caretaker({ ...parts, lifecycle, snapshots, fleet, timeline })
  const addresses = new ClusterAddresses(db, clock, parts.ownAddresses)
  /** The workers that this process has heard from. */
  const joined = new Set<WorkerId>()

  const serviceFor = (worker: WorkerId): ControlService => ({
    async renew(renewal) {
      if (renewal.placement.worker !== worker) throw new BerthError('permission_denied', `this link is ${worker}'s`)
      const placed = await fleet.renew(renewal)
      const well = new Set(renewal.well.map(({ sandbox, generation }) => `${sandbox} ${generation}`))
      for (const { sandbox, generation, boot } of placed) {
        if (boot !== renewal.placement.boot || !well.has(`${sandbox} ${generation}`)) caretaker.suspect(sandbox)
      }
      const own = new Set(placed.map(({ sandbox }) => sandbox))
      for (const { sandbox, kind, detail } of renewal.notices)
        if (own.has(sandbox)) timeline.note(sandbox, kind, detail)
      joined.add(worker)
      return {
        leaseMs,
        keys: signer.bundle,
        cluster: await addresses.changedFrom(renewal.machine.clusterDigest),
        placed: placed.map(({ sandbox, generation }) => ({ sandbox, generation })),
      }
    },
    injection: ({ host, ...resident }) => networks.injection(worker, resident, host),
    leave: () => caretaker.evacuate(worker).then(() => ({})),
  })

  /** Serves a link whose peer has proved to be that worker. */
  function serveWorker(link: Link, worker: WorkerId): void {
    const rpc = new Rpc(link, serve(controlCalls, serviceFor(worker)))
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
