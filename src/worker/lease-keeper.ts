import { backoff, type Cancel, type Clock, within } from '../common/clock.ts'
import { BerthError, hasCode, messageOf } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import type { Log } from '../common/log.ts'
import type { Meter } from '../common/meter.ts'
import type { Verifier } from '../identity/key-bundle.ts'
import { type ControlService, controlCalls, type Renewal } from '../wire/cluster-calls.ts'
import { client } from '../wire/contract.ts'
import type { Link } from '../wire/link.ts'
import { Rpc } from '../wire/rpc.ts'
import type { ClosedRanges } from './egress/closed-ranges.ts'
import type { Host } from './host.ts'
import type { SandboxManager } from './manager.ts'

const RENEWALS_PER_LEASE = 3
/** Lets a burst of alarms share one renewal. */
const ALARM_DELAY = 10
const KEY_NEWS_DELAY = 200

interface Dependencies {
  self: Pick<Renewal, 'placement' | 'address' | 'offer' | 'slots' | 'premises'>
  dialControl(): Promise<Link>
  manager: SandboxManager
  host: Pick<Host, 'keepWarm'>
  verifier: Verifier
  closed: Pick<ClosedRanges, 'ownAddresses' | 'setCluster'>
  clock: Clock
  log: Log
  meter?: Meter
}

/** Renews the worker's lease, which is also how it joins, reports and gets its keys. */
export class LeaseKeeper {
  #connection: { link: Link; control: ControlService } | undefined
  #interval = 10 * SECOND
  #failures = 0
  #cancelNext: Cancel | undefined
  #state: 'idle' | 'due' | 'renewing' | 'stopped' = 'idle'
  #again = false
  #clusterDigest = ''
  #leaseEnds = 0
  readonly #first = Promise.withResolvers<void>()

  constructor(private readonly deps: Dependencies) {
    deps.manager.onAlarm = () => this.renewSoon()
    this.#first.promise.catch(() => {})
    deps.meter?.gauge('lease_remaining_seconds', async () => [
      [{}, Math.max(0, this.#leaseEnds - deps.clock.uptime()) / SECOND],
    ])
  }

  get isHeld(): boolean {
    return this.deps.clock.uptime() < this.#leaseEnds
  }

  /** Settles with the first lease, or with a refusal that trying again would not change. */
  get joined(): Promise<void> {
    return this.#first.promise
  }

  renewSoon(): void {
    if (this.#state === 'renewing') this.#again = true
    if (this.#state !== 'idle') return
    this.#state = 'due'
    this.#schedule(ALARM_DELAY)
  }

  /** The link that renewals use serves other calls too. */
  control(): Promise<ControlService> {
    return this.#connect()
  }

  stop(): void {
    this.#state = 'stopped'
    this.#cancelNext?.()
  }

  #schedule(ms: number): void {
    this.#cancelNext?.()
    this.#cancelNext = this.deps.clock.after(ms, async () => {
      this.#state = 'renewing'
      this.#again = false
      const { clock, meter } = this.deps
      const started = clock.uptime()
      const wait = await this.#renew()
      meter?.time('lease_renewal_seconds', { outcome: this.#failures ? 'failed' : 'ok' }, clock.uptime() - started)
      if (this.#state !== 'renewing') return
      this.#state = 'idle'
      this.#schedule(this.#again ? ALARM_DELAY : wait)
    })
  }

  /** Returns how long to wait before the next one. */
  async #renew(): Promise<number> {
    const { self, manager, verifier, closed, clock, log } = this.deps
    try {
      const control = await this.#connect()
      const { granted, gatewayKeys, ...report } = manager.report()
      const own = verifier.bundle?.version ?? 0
      const keyVersions = { own, oldest: Math.min(own, ...gatewayKeys) }
      const machine = { addresses: closed.ownAddresses(), clusterDigest: this.#clusterDigest }
      // Counted from the sending, so that however late the answer, the lease ends here first.
      const sent = clock.uptime()
      const late = () => new BerthError('no_answer', 'the control plane did not answer')
      const grant = await within(
        clock,
        this.#interval,
        control.renew({ ...self, ...report, machine, keyVersions }),
        late,
      )
      verifier.install(grant.keys)
      if (grant.cluster) {
        closed.setCluster(grant.cluster.addresses)
        this.#clusterDigest = grant.cluster.digest
      }
      this.#leaseEnds = sent + grant.leaseMs
      granted(grant.placed, this.#leaseEnds)
      this.deps.host.keepWarm?.(grant.warmth)
      this.#first.resolve()
      this.#failures = 0
      this.#interval = grant.leaseMs / RENEWALS_PER_LEASE
      // A rotation waits to hear that new keys have arrived.
      if (own > 0 && own !== grant.keys.version) return Math.min(this.#interval, KEY_NEWS_DELAY)
      return this.#interval - (clock.uptime() - sent)
    } catch (error) {
      this.#connection?.link.close(error as Error)
      if (hasCode(error, 'invalid_argument', 'permission_denied')) this.#first.reject(error)
      if (this.#failures === 10) log.warn({ reason: messageOf(error) }, 'cannot renew the lease; still trying')
      return backoff(this.#failures++)
    }
  }

  async #connect(): Promise<ControlService> {
    if (this.#connection) return this.#connection.control
    const link = await this.deps.dialControl()
    const rpc = new Rpc(link)
    link.onFrame = (frame) => void rpc.receive(frame)
    link.onClose = (reason) => {
      rpc.close(reason)
      if (this.#connection?.link === link) this.#connection = undefined
      // A restarted control plane should hear from every worker at once.
      if (this.#state === 'idle') this.renewSoon()
    }
    this.#connection = { link, control: client(controlCalls, rpc.call) }
    return this.#connection.control
  }
}
