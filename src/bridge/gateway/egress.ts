import type { Socket } from 'node:net'
import { readOpening } from '../../channels/first-bytes.ts'
import { abort, splice } from '../../channels/splice.ts'
import { BerthError, hasCode, messageOf } from '../../common/errors.ts'
import { limits, SECOND } from '../../common/limits.ts'
import { originalDestination } from '../../linux/tcp.ts'
import type { EgressPolicy } from '../../wire/egress.ts'
import type { EgressDecision, ManagerCalls } from '../../wire/manager-calls.ts'
import { type Claim, claimIn } from './claimed-name.ts'
import { Injector } from './injector.ts'
import { answerQuery, Names } from './names.ts'
import { Policy } from './policy.ts'
import { Uplink } from './uplink.ts'

/** Where the server speaks first, the client's name never comes. */
const CLAIM_WAIT = { maxBytes: limits.headers, ms: 500 }
const REPORT_WINDOW = 10 * SECOND
const REPORTS_PER_WINDOW = 50

/** Where a connection really goes, and a name that this address really has. */
interface Destination {
  address: string
  name: string | undefined
}

interface Connection {
  destination?: Destination
  uplinks: Set<Uplink>
}

/** The only way out of a sandbox. */
export class Egress {
  #policy: Policy
  readonly #names: Names
  readonly #injector: Injector
  readonly #connections = new Map<Socket, Connection>()
  #lookups = 0
  #reported = { since: 0, decisions: new Set<string>() }

  constructor(
    policy: EgressPolicy,
    private readonly manager: ManagerCalls,
    /** False behind a fence, and once the lease has lapsed. */
    private readonly mayFlow: () => boolean,
  ) {
    this.#policy = new Policy(policy)
    this.#names = new Names(manager.resolve)
    this.#injector = new Injector(manager)
  }

  /** Connections that the new lists deny are reset, and the rest carry on. */
  setPolicy(policy: EgressPolicy): void {
    this.#policy = new Policy(policy)
    for (const [guest, { destination }] of this.#connections) {
      if (!destination || !this.#policy.permits(destination.address, destination.name)) this.#cut(guest)
    }
  }

  carryOn(): void {
    for (const { uplinks } of this.#connections.values()) for (const uplink of uplinks) uplink.carryOn()
  }

  async answer(query: Buffer): Promise<Buffer | undefined> {
    if (this.#lookups >= limits.lookupsAtOnce) return undefined
    this.#lookups++
    return answerQuery(query, async (name) => {
      if (this.#policy.permitsLookup(name)) return this.#names.addressesOf(name)
      this.#report({ verdict: 'denied', target: name, reason: 'the policy denies the look-up' })
      return []
    }).finally(() => this.#lookups--)
  }

  async accept(guest: Socket): Promise<void> {
    const connection: Connection = { uplinks: new Set() }
    this.#connections.set(guest, connection)
    guest.on('close', () => this.#connections.delete(guest))
    let target = 'unknown'
    try {
      const { address, port } = originalDestination(guest)
      target = `${address}:${port}`
      if (this.#connections.size > limits.outboundConnections) throw denied('it has too many connections open')
      const claim = this.#policy.needsName(address) ? await this.#claimOf(guest) : undefined
      const destination = await this.#decide(address, claim?.name)
      target = `${destination.name ?? destination.address}:${port}`
      if (!this.#policy.permits(destination.address, destination.name)) throw denied('the policy denies it')
      connection.destination = destination
      const dial = () => this.#dial(guest, connection, { address: destination.address, port })
      const injected = claim?.isTls && claim.name === destination.name && claim.name && this.#policy.injects(claim.name)
      if (injected) await this.#injector.serve(guest, claim.name as string, dial)
      else splice(guest, await dial())
      this.#report({ verdict: injected ? 'injected' : 'allowed', target })
    } catch (error) {
      if (hasCode(error, 'permission_denied')) this.#report({ verdict: 'denied', target, reason: messageOf(error) })
      this.#cut(guest)
    }
  }

  #claimOf(guest: Socket): Promise<Claim | undefined> {
    return readOpening(guest, CLAIM_WAIT, (bytes) => {
      const value = claimIn(bytes)
      return value && { value, used: 0 }
    })
  }

  /** A claimed name counts only with an address that the gateway itself has found for it. */
  async #decide(address: string, claimed: string | undefined): Promise<Destination> {
    const [policy, names] = [this.#policy, this.#names]
    if (claimed && (policy.allowsName(claimed) || policy.injects(claimed)) && policy.permitsLookup(claimed)) {
      if (names.hasHad(claimed, address)) return { address, name: claimed }
      // The guest may hold an answer from before a move. It gets the name's own server, not the address it chose.
      const found = await names.addressesOf(claimed)
      const own = found.includes(address) ? address : found[0]
      if (own) return { address: own, name: claimed }
    }
    // Here a claim can only count against the connection.
    if (claimed) {
      const asClaimed = { address, name: policy.allowsName(claimed) ? undefined : claimed }
      if (!policy.permits(address, asClaimed.name)) return asClaimed
    }
    await Promise.allSettled(policy.deniedHosts.map((name) => names.addressesOf(name)))
    const known = names.namesOf(address)
    const vouching = claimed ? undefined : known.find((name) => policy.allowsName(name))
    const others = known.filter((name) => !policy.allowsName(name))
    return { address, name: vouching ?? others.find((name) => !policy.permits(address, name)) ?? others[0] }
  }

  async #dial(guest: Socket, { uplinks }: Connection, request: { address: string; port: number }): Promise<Uplink> {
    if (!this.mayFlow() || guest.destroyed) throw new BerthError('unavailable', 'the sandbox is cut off')
    const uplink = await Uplink.dial(request, this.mayFlow)
    uplinks.add(uplink.on('error', () => {}).on('close', () => uplinks.delete(uplink)))
    if (guest.destroyed) uplink.destroy()
    return uplink
  }

  #cut(guest: Socket): void {
    for (const uplink of this.#connections.get(guest)?.uplinks ?? []) uplink.destroy()
    abort(guest)
  }

  /** Each distinct decision once in a while, so that a guest cannot flood its timeline or the worker. */
  #report(decision: EgressDecision): void {
    const now = performance.now()
    if (now - this.#reported.since > REPORT_WINDOW) this.#reported = { since: now, decisions: new Set() }
    const [{ decisions }, key] = [this.#reported, JSON.stringify(decision)]
    if (decisions.has(key) || decisions.size >= REPORTS_PER_WINDOW) return
    decisions.add(key)
    this.manager.decided(decision).catch(() => {})
  }
}

const denied = (why: string) => new BerthError('permission_denied', why)
