import type { Clock } from '../common/clock.ts'
import type { EdgeIdentity } from '../identity/execution.ts'
import type { Database } from './store/schema.ts'

const MISSED_BEATS = 4

/** How an operation's owner is written down: one run of one replica. */
export const ownerName = ({ name, boot }: EdgeIdentity) => `${name} ${boot}`

/**
 * Which replicas are alive. That only says when to take an operation over, and may be wrong either way: it is the
 * epoch, and not this, that fences the last owner.
 */
export class Replicas {
  private constructor(
    private readonly db: Database,
    private readonly clock: Clock,
    readonly self: EdgeIdentity,
    readonly beatMs: number,
  ) {}

  /** This run's boot is above that of every earlier one under the name, even if a clock was set back. */
  static async join(db: Database, clock: Clock, name: string, beatMs: number): Promise<Replicas> {
    const last = await db.selectFrom('replicas').select('boot').where('name', '=', name).executeTakeFirst()
    return new Replicas(db, clock, { name, boot: Math.max(Math.round(clock.now()), (last?.boot ?? 0) + 1) }, beatMs)
  }

  /** False if a later replica has taken this one's name. */
  async beat(facts: { addresses: string[]; keyVersion: number }): Promise<boolean> {
    const row = {
      ...this.self,
      alive_until: Math.round(this.clock.now() + MISSED_BEATS * this.beatMs),
      machine_json: JSON.stringify(facts.addresses),
      key_version: facts.keyVersion,
    }
    const { numInsertedOrUpdatedRows } = await this.db
      .insertInto('replicas')
      .values(row)
      .onConflict((conflict) => conflict.column('name').doUpdateSet(row).where('replicas.boot', '<=', row.boot))
      .executeTakeFirst()
    return Boolean(numInsertedOrUpdatedRows)
  }

  async isAlive(owner: string): Promise<boolean> {
    const [name = '', boot] = owner.split(' ')
    const row = await this.db.selectFrom('replicas').selectAll().where('name', '=', name).executeTakeFirst()
    return row?.boot === Number(boot) && row.alive_until > this.clock.now()
  }

  /** So that whatever it leaves unfinished is taken over at once. */
  async leave(): Promise<void> {
    const { name, boot } = this.self
    await this.db
      .updateTable('replicas')
      .set({ alive_until: 0 })
      .where('name', '=', name)
      .where('boot', '=', boot)
      .execute()
  }
}
