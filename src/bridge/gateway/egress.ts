import type { Socket } from 'node:net'
import type { Duplex } from 'node:stream'
import { readOpening } from '../../channels/first-bytes.ts'
import { abort, splice } from '../../channels/splice.ts'
import { BerthError, hasCode, messageOf } from '../../common/errors.ts'
import { limits, SECOND } from '../../common/limits.ts'
import { originalDestination } from '../../linux/tcp.ts'
import type { EgressPolicy, UplinkRequest } from '../../wire/egress.ts'
import type { EgressDecision, ManagerCalls } from '../../wire/manager-calls.ts'
import { type Claim, claimIn } from './claimed-name.ts'
import type { Gate } from './gate.ts'
import { Injector } from './injector.ts'
import { answerQuery, Names } from './names.ts'
import { type Destination, Policy } from './policy.ts'
import { dialUplink } from './uplink.ts'

/** Where the server speaks first, the client's name never comes. */
const CLAIM_WAIT = 500
/** Here the client speaks first, and a slow one must still get its credentials. */
const WEB = { ports: [80, 443], claimWait: 15 * SECOND }
const REPORT_WINDOW = 10 * SECOND
const REPORTS_PER_WINDOW = 50

interface Connection {
  guest: Socket
  uplinks: Set<Duplex>
  /** Once it has been let through. */
  admitted?: { destination: Destination; port: number; injectedFor?: string }
}

/** The only way out of a sandbox. */
export class Egress {
  #policy: Policy
  readonly #names: Names
  readonly #injector: Injector
  readonly #connections = new Set<Connection>()
  #lookups = 0
  #reported = { since: 0, decisions: new Set<string>() }

  constructor(
    policy: EgressPolicy,
    private readonly manager: ManagerCalls,
    private readonly gate: Gate,
  ) {
    this.#policy = new Policy(policy)
    this.#names = new Names((name) => gate.opened().then(() => manager.resolve(name)))
    this.#injector = new Injector(manager)
  }

  get isQuiet(): boolean {
    return this.#connections.size === 0
  }

  /** Connections that the new policy denies are reset, and the rest carry on. */
  setPolicy(policy: EgressPolicy): void {
    this.#policy = new Policy(policy)
    for (const connection of this.#connections) {
      if (!connection.admitted) continue
      this.#review(connection)
      const { address } = connection.admitted.destination
      void this.#lookUpSuspects(address).then((suspects) => this.#review(connection, suspects))
    }
  }

  cutAll(): void {
    for (const connection of this.#connections) this.#cut(connection)
  }

  async answer(query: Buffer): Promise<Buffer | undefined> {
    if (this.#lookups >= limits.lookupsAtOnce) return undefined
    this.#lookups++
    return answerQuery(query, async (name) => {
      await this.gate.opened()
      if (this.#policy.permitsLookup(name)) return this.#names.addressesOf(name)
      this.#report({ verdict: 'denied', target: name, reason: 'the policy denies the look-up' })
      return []
    }).finally(() => this.#lookups--)
  }

  async accept(guest: Socket): Promise<void> {
    const connection: Connection = { guest, uplinks: new Set() }
    const closed = new Promise((resolve) => guest.on('close', resolve))
    this.#connections.add(connection)
    await this.#serve(connection).catch(() => this.#cut(connection))
    // It counts until its look-ups and its dial are over too, or hanging up would be a way round the limit.
    await closed
    this.#connections.delete(connection)
  }

  async #serve(connection: Connection): Promise<void> {
    const { guest } = connection
    const { address, port } = originalDestination(guest)
    let target = `${address}:${port}`
    try {
      if (this.#connections.size > limits.outboundConnections) throw denied('it has too many connections open')
      await this.gate.opened()
      const { claim, opening } = await this.#hear(guest, { address, port })
      const destination = await this.#locate(address, claim?.name)
      const name = trueName(destination)
      target = targetOf(destination, port)
      if (!this.#policy.permits(destination)) throw denied(this.#whyDenied(destination))
      const injectedFor = claim?.isTls && name && name === claim.name && this.#policy.injects(name) ? name : undefined
      connection.admitted = { destination, port, injectedFor }
      const dial = () => this.#dial(connection, { address: destination.address, port })
      if (injectedFor) await this.#injector.serve(guest, injectedFor, dial)
      else {
        const uplink = await dial()
        if (guest.readableEnded) uplink.write(opening)
        splice(guest, uplink)
      }
      this.#report({ verdict: injectedFor ? 'injected' : 'allowed', target })
    } catch (error) {
      if (hasCode(error, 'permission_denied')) this.#report({ verdict: 'denied', target, reason: messageOf(error) })
      throw error
    }
  }

  /** The bytes read are put back, unless the guest has ended: then `opening` is all that it sent. */
  async #hear(guest: Socket, { address, port }: UplinkRequest): Promise<{ claim?: Claim; opening: Buffer }> {
    let opening: Buffer = Buffer.alloc(0)
    if (!this.#policy.needsClaim(address)) return { opening }
    const isPatient = WEB.ports.includes(port) && this.#policy.permits({ address, names: this.#names.namesOf(address) })
    const wait = { maxBytes: limits.headers, ms: isPatient ? WEB.claimWait : CLAIM_WAIT }
    const claim = await readOpening(guest, wait, (bytes) => {
      opening = bytes
      const value = claimIn(bytes)
      return value && { value, used: 0 }
    })
    return { claim, opening }
  }

  /** Finds out what the policy needs to know. The guest's word is never taken for an address's name. */
  async #locate(dialled: string, claimed: string | undefined): Promise<Destination> {
    const policy = this.#policy
    let address = dialled
    if (claimed && policy.favours(claimed) && !this.#names.hasHad(claimed, dialled)) {
      // The guest may hold an answer from before a move. It gets the name's own server, not the address it chose.
      const found = await this.#names.addressesOf(claimed)
      if (!found.includes(dialled)) address = found[0] ?? dialled
    }
    const suspects = await this.#lookUpSuspects(address)
    if (policy !== this.#policy) return this.#locate(dialled, claimed)
    return { address, names: this.#names.namesOf(address), suspects, claimed }
  }

  /** The denied names that have this address. One that cannot be looked up might, and counts. */
  async #lookUpSuspects(address: string): Promise<string[]> {
    const has = (name: string) =>
      this.#names.addressesOf(name).then(
        (found) => found.includes(address),
        () => true,
      )
    const suspects = this.#policy.suspectsFor(address).map(async (name) => ((await has(name)) ? [name] : []))
    return (await Promise.all(suspects)).flat()
  }

  #whyDenied(destination: Destination): string {
    const isOnlyInDoubt = this.#policy.permits({ ...destination, suspects: [] })
    return isOnlyInDoubt
      ? `the denied domain ${destination.suspects?.[0]} could not be looked up`
      : 'the policy denies it'
  }

  #review(connection: Connection, suspects: string[] = []): void {
    if (!connection.admitted) return
    const { destination, port, injectedFor } = connection.admitted
    const now = { ...destination, suspects, names: [...destination.names, ...this.#names.namesOf(destination.address)] }
    if (this.#policy.permits(now) && (!injectedFor || this.#policy.injects(injectedFor))) return
    this.#report({ verdict: 'denied', target: targetOf(now, port), reason: 'the policy has changed' })
    this.#cut(connection)
  }

  async #dial({ guest, uplinks }: Connection, request: UplinkRequest): Promise<Duplex> {
    await this.gate.opened()
    if (guest.destroyed) throw new BerthError('unavailable', 'the connection was cut')
    const uplink = await dialUplink(request, this.gate)
    uplinks.add(uplink.on('close', () => uplinks.delete(uplink)))
    if (guest.destroyed) uplink.destroy()
    return uplink
  }

  #cut({ guest, uplinks }: Connection): void {
    abort(guest)
    for (const uplink of uplinks) uplink.destroy()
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
const trueName = ({ names, claimed }: Destination) => names.find((name) => name === claimed) ?? names[0]
const targetOf = (destination: Destination, port: number) => `${trueName(destination) ?? destination.address}:${port}`
