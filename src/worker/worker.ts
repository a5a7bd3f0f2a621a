import type { Clock } from '../common/clock.ts'
import { hasCode } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import type { Log } from '../common/log.ts'
import type { Meter } from '../common/meter.ts'
import type { EdgeIdentity, Placement } from '../identity/execution.ts'
import { Verifier } from '../identity/key-bundle.ts'
import type { Generations } from '../storage/generations.ts'
import type { SnapshotStore } from '../storage/snapshot-store.ts'
import type { Renewal, WorkerService } from '../wire/cluster-calls.ts'
import type { Link } from '../wire/link.ts'
import { Admission } from './admission.ts'
import { type BuildStore, buildService } from './build-service.ts'
import type { ClosedRanges } from './egress/closed-ranges.ts'
import type { Host } from './host.ts'
import { LeaseKeeper } from './lease-keeper.ts'
import { leave } from './leaving.ts'
import { SandboxManager } from './manager.ts'
import { serveNodeApi } from './node-api.ts'
import { Observer } from './observer.ts'
import type { RecordStore } from './records.ts'

const SNAPSHOTS_PER_PAGE = 5000
const DROPS_AT_ONCE = 4

interface WorkerParts {
  placement: Placement
  slots: number
  premises: Renewal['premises']
  generations: Pick<Generations, 'mark' | 'highest' | 'list' | 'drop'>
  host: Host
  records: RecordStore
  closed: Pick<ClosedRanges, 'ownAddresses' | 'setCluster'>
  snapshots: Pick<SnapshotStore, 'list' | 'drop'>
  builds: BuildStore
  /** Returns the address at which the control process can reach this worker. */
  listen(accept: (link: Link, edge: EdgeIdentity) => void): Promise<string>
  dialControl(): Promise<Link>
  clock: Clock
  log: Log
  meter?: Meter
}

/** Puts a worker together from its parts, adopts what the last boot left, and joins the control plane. */
export async function startWorker(parts: WorkerParts) {
  const { placement, host, slots, premises, generations, snapshots, clock, log } = parts
  const verifier = new Verifier()
  const manager: SandboxManager = new SandboxManager({
    ...parts,
    keys: () => verifier.bundle,
    injection: async (request) => (await lease.control()).injection(request),
  })
  await manager.recover()
  const admission = new Admission(
    verifier,
    clock,
    (sandbox) => manager.executionOf(sandbox),
    () => lease.isHeld,
  )

  const done = () => ({})
  const service: WorkerService = {
    ...buildService(manager, parts.builds),
    launch: (request) => manager.launch(request),
    activate: (request) => manager.activate(request).then(done),
    checkpoint: (request) => manager.checkpoint(request),
    retire: (request) => manager.retire(request).then(done),
    inspect: async (request) => manager.inspect(request),
    samples: async (request) => manager.require(request).guest.samples(),
    metrics: async () => (await parts.meter?.text()) ?? '',
    listSnapshots: ({ after }) => snapshots.list({ after, limit: SNAPSHOTS_PER_PAGE }),
    listGenerations: ({ after }) => generations.list(after),
    dropGenerations: ({ ids }) => generations.drop(ids).then(done),
    async dropSnapshots({ ids }) {
      // One that an abandoned save is still writing may resist. It must not hold up the rest, and is swept next time.
      await inParallel(ids, DROPS_AT_ONCE, (id) =>
        snapshots.drop(id).catch((err) => {
          if (hasCode(err, 'unavailable')) throw err
          log.warn({ id, err }, 'a snapshot was not removed')
        }),
      )
      return {}
    },
  }

  const observer = new Observer(parts)
  const address = await parts.listen((link, edge) => serveNodeApi(link, edge, { service, admission, observer, clock }))
  const lease: LeaseKeeper = new LeaseKeeper({
    ...parts,
    self: { placement, address, offer: host.offer, slots, premises },
    manager,
    verifier,
  })
  lease.renewSoon()
  return {
    manager,
    lease,
    leave: (patience: number) => leave({ boot: placement.boot, lease, manager, clock, patience }),
  }
}
