import { sql } from 'kysely'
import { HOUR } from '../src/common/limits.ts'
import { FIRST_KEY } from '../src/control/api-keys.ts'
import { createControlPlane } from '../src/control/control-plane.ts'
import { randomId } from '../src/control/ids.ts'
import { Keyring } from '../src/control/keyring.ts'
import { Replicas } from '../src/control/replicas.ts'
import { openDatabase } from '../src/control/store/database.ts'
import { systemClock as clock } from '../src/linux/clock.ts'
import { Router } from '../src/routing/router.ts'
import { controlCalls } from '../src/wire/cluster-calls.ts'
import { client } from '../src/wire/contract.ts'
import { channelOf, encodeFrame, FrameType, typeOf } from '../src/wire/frame.ts'
import type { Link } from '../src/wire/link.ts'
import { Rpc } from '../src/wire/rpc.ts'
import { Kind, readToEnd } from '../src/wire/stream.ts'

const [SANDBOXES_EACH, SLOTS] = [100, 128]
const IMAGE = '0'.repeat(64)
const resources = { cpus: 2, memoryMiB: 1024, diskMiB: 10_240 }
const needs = { runtime: 'gvisor', cpuFeatures: ['sse4_2', 'avx2', 'aes'] }

function linkedPair(): [Link, Link] {
  const [a, b] = [0, 1].map(() => ({ backlog: 0, close() {}, onClose() {} }) as Link)
  a.send = a.sendLater = (frame) => queueMicrotask(() => b.onFrame(frame))
  b.send = b.sendLater = (frame) => queueMicrotask(() => a.onFrame(frame))
  return [a, b]
}

/** A worker that does at once whatever it is asked, and ends every stream. */
async function dialWorker(): Promise<Link> {
  const [near, far] = linkedPair()
  const rpc = new Rpc(far, (method) => (method === 'launch' ? needs : {}))
  far.onFrame = (frame) => {
    if (rpc.receive(frame) || typeOf(frame) !== FrameType.open) return
    far.send(encodeFrame(FrameType.data, channelOf(frame), { tag: Kind.end, payload: 'null' }))
  }
  return near
}

/** The real control plane and router on a real database, with workers that run nothing. */
export class SimulatedFleet {
  queries = 0
  control: ReturnType<typeof createControlPlane>
  workers: { renew(): Promise<unknown> }[]
  #router: Router
  #callerOf: (sandbox: string) => { sandbox: string; token: string }
  #unused: string[]

  static async start(url: string, sandboxes: number): Promise<SimulatedFleet> {
    const fleet = new SimulatedFleet()
    const db = (await openDatabase(url)).withPlugin({
      transformQuery({ node }) {
        fleet.queries++
        return node
      },
      transformResult: async ({ result }) => result,
    })
    const [keyring, replicas] = [
      await Keyring.open(db, 'master key', clock),
      await Replicas.join(db, clock, 'edge', HOUR),
    ]
    const { signer } = keyring
    const parts = {
      db,
      keyring,
      signer,
      replicas,
      edge: replicas.self,
      dialWorker,
      clock,
      log: console,
      newId: randomId,
    }
    const control = createControlPlane({
      ...parts,
      leaseMs: HOUR,
      baseResources: resources,
      guestAuthority: { cert: '' },
    })
    const key = await control.apiKeys.add('hash', FIRST_KEY)
    fleet.control = control
    fleet.#router = new Router(control, parts)
    fleet.#callerOf = (sandbox) => ({ sandbox, token: signer.token('access', sandbox, key.id) })
    fleet.workers = Array.from({ length: sandboxes / SANDBOXES_EACH }, (_, number) => fleet.#worker(`w${number}`))
    for (const worker of fleet.workers) await worker.renew()
    await fleet.#fill()
    return fleet
  }

  create(lifeMs: number) {
    const spec = { image: IMAGE, resources, env: {}, metadata: {}, onTimeout: 'kill', autoResume: false }
    return this.control.lifecycle.create({ tenant: FIRST_KEY.tenant, template: 'base', spec, lifeMs })
  }

  unusedCaller() {
    return this.#callerOf(this.#unused.pop())
  }

  async ping(caller: { sandbox: string; token: string }): Promise<void> {
    const operation = this.#router.open(caller, 'ping', {})
    await readToEnd(operation).finally(() => operation.close())
  }

  #worker(worker: string) {
    const [near, far] = linkedPair()
    const rpc = new Rpc(near)
    near.onFrame = (frame) => void rpc.receive(frame)
    this.control.serveWorker(far, { worker })
    const report = {
      placement: { worker, boot: 1, substrate: 'direct' },
      offer: { runtimes: [needs.runtime], cpuFeatures: needs.cpuFeatures },
      premises: { home: worker, store: 'store', baseImage: IMAGE },
      keyVersions: { oldest: 1, own: 1 },
      machine: { addresses: [`fd00::${worker.slice(1)}`], clusterDigest: '' },
      address: worker,
      slots: SLOTS,
      notices: [],
      well: [],
    }
    return {
      report,
      async renew() {
        const { cluster } = await client(controlCalls, rpc.call).renew(report)
        report.machine.clusterDigest = cluster?.digest ?? report.machine.clusterDigest
      },
    }
  }

  /** One real create for each worker, and copies of its rows: making them all would take minutes. */
  async #fill(): Promise<void> {
    const { db } = this.control
    for (const _ of this.workers) await this.create(24 * HOUR)
    for (let n = 1; n < SANDBOXES_EACH; n++) {
      // A copy is told from an original by the length of its ID.
      await sql`WITH copies AS (
          INSERT INTO sandboxes SELECT (jsonb_populate_record(s, jsonb_build_object('id', md5(id || ${sql.lit(n)})))).*
          FROM sandboxes s WHERE length(id) < 32 RETURNING id, started_at)
        INSERT INTO events (sandbox, at, kind, detail_json)
        SELECT id, started_at, 'running', '{}' FROM copies, generate_series(1, 2)`.execute(db)
    }
    await sql`VACUUM ANALYZE`.execute(db)
    const rows = await db.selectFrom('sandboxes').select(['id', 'worker']).orderBy('id').execute()
    const held = Map.groupBy(rows, ({ worker }) => worker)
    for (const { report, renew } of this.workers) {
      report.well = held.get(report.address).map(({ id }) => ({ sandbox: id, generation: 1, activation: 1 }))
      await renew()
    }
    this.#unused = rows.map(({ id }) => id)
  }
}
