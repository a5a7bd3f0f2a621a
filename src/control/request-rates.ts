import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'

/**
 * A token bucket for each tenant that has a request rate. It holds one second's worth, so the next token is never
 * more than a second away. Each replica has its own, as a shared one would put the database on every request's path.
 */
export class RequestRates {
  readonly #buckets = new Map<string, { perSecond: number; tokens: number; at: number }>()

  constructor(private readonly clock: Pick<Clock, 'uptime'>) {}

  /** Null lifts the limit. The rate that a tenant already has does not refill its bucket. */
  set(tenant: string, perSecond: number | null): void {
    if (perSecond === null) this.#buckets.delete(tenant)
    else if (this.#buckets.get(tenant)?.perSecond !== perSecond)
      this.#buckets.set(tenant, { perSecond, tokens: perSecond, at: this.clock.uptime() })
  }

  /** Counts one request, or refuses it. A refused one costs nothing. */
  take(tenant: string): void {
    const bucket = this.#buckets.get(tenant)
    if (!bucket) return
    const [now, { perSecond }] = [this.clock.uptime(), bucket]
    bucket.tokens = Math.min(perSecond, bucket.tokens + ((now - bucket.at) * perSecond) / SECOND)
    bucket.at = now
    if (bucket.tokens < 1)
      throw new BerthError('rate_limited', `tenant ${tenant} is over its request rate, ${perSecond} a second`)
    bucket.tokens--
  }
}
