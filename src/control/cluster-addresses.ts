import { createHash } from 'node:crypto'
import type { Clock } from '../common/clock.ts'
import { HOUR, SECOND } from '../common/limits.ts'
import type { LeaseGrant } from '../wire/cluster-calls.ts'
import type { Database } from './store/schema.ts'

const REUSED_FOR = SECOND
/** A worker that is cut off may still be listening. One that is long gone may have given its address up. */
const KEPT_AFTER_LEASE = HOUR

type Cluster = NonNullable<LeaseGrant['cluster']>

/** The addresses of every machine that Berth runs on. */
export class ClusterAddresses {
  #last: { at: number; cluster: Promise<Cluster> } | undefined

  constructor(
    private readonly db: Database,
    private readonly clock: Clock,
  ) {}

  /** Undefined if that digest is still theirs. */
  async changedFrom(digest: string): Promise<Cluster | undefined> {
    const at = this.clock.uptime()
    if (!this.#last || at - this.#last.at > REUSED_FOR) this.#last = { at, cluster: this.#read() }
    const cluster = await this.#last.cluster
    return cluster.digest === digest ? undefined : cluster
  }

  async #read(): Promise<Cluster> {
    const since = Math.round(this.clock.now() - KEPT_AFTER_LEASE)
    const rows = await this.db
      .selectFrom('workers')
      .select('machine_json')
      .where('lease_ends', '>', since)
      .union(this.db.selectFrom('replicas').select('machine_json').where('alive_until', '>', since))
      .execute()
    const addresses = [...new Set(rows.flatMap(({ machine_json }) => JSON.parse(machine_json) as string[]))].sort()
    return { addresses, digest: createHash('sha256').update(addresses.join()).digest('base64') }
  }
}
