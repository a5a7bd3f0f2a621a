import { randomBytes } from 'node:crypto'
import { type Clock, sleep, within } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import type { ExecutionIdentity } from '../identity/execution.ts'
import type { KeyBundle } from '../identity/key-bundle.ts'
import { deny, isSameExecution, type Refusal, refresh, Unverified } from '../identity/verdict.ts'
import type { Activation, Checkpoint, Health, Renewal, SnapshotRef } from '../wire/cluster-calls.ts'
import type { ManagerCalls } from '../wire/manager-calls.ts'
import type { Arguments, ManagerOperation } from '../wire/operations.ts'
import { readToEnd, type Stream } from '../wire/stream.ts'
import type { Standing } from './admission.ts'
import { boot } from './boot.ts'
import { BridgeConnection, finished } from './bridge-connection.ts'
import type { Guest } from './host.ts'
import type { RuntimeRecord } from './records.ts'

export type ResidentRecord = NonNullable<RuntimeRecord['resident']>

const AGENT_DEADLINE = 30 * SECOND
/** A guest can drop its transport at will, and each new one costs a process, and an activation in the database. */
const REDIAL_EVERY = 2 * SECOND

export const superseded = (what: string) => new BerthError('wrong_state', `${what} has been superseded`)

interface Surroundings {
  clock: Clock
  persist(record: ResidentRecord): void
  /** Its health may have changed. */
  alarm(): void
  /** For the sandbox's timeline. */
  notice(notice: Omit<Renewal['notices'][number], 'sandbox'>): void
  keys(): KeyBundle | undefined
  injection: ManagerCalls['injection']
}

/** One generation of a sandbox on this worker. Its manager calls one of the asynchronous methods at a time. */
export class Execution implements Standing {
  distrust: Refusal | undefined
  leaseEnds = 0
  /** Of the key bundle that its gateway has confirmed. */
  keyVersion = 0
  openBridge: BridgeConnection | undefined
  #bridge: BridgeConnection | undefined
  #bridgeIsLost = false
  #redialAt = -Infinity
  #death: string | undefined

  constructor(
    private record: ResidentRecord,
    readonly guest: Guest,
    private readonly around: Surroundings,
  ) {
    guest.supervise({
      relieveMemory: async () => {
        await this.#tellAgent('relieveMemory', { limitMiB: record.launch.resources.memoryMiB })
        this.#noteMemoryKill()
      },
      condemn: (reason) => this.end(reason),
    })
  }

  get generation(): number {
    return this.record.launch.generation
  }

  get identity(): ExecutionIdentity | undefined {
    return this.record.identity
  }

  get isFenced(): boolean {
    return (this.identity?.activation ?? 0) <= this.record.fencedThrough
  }

  health(): Health {
    const reason = this.#death ?? this.guest.death()
    if (reason) return { state: 'dead', reason }
    const state = this.#bridgeIsLost ? 'cut_off' : this.openBridge ? 'well' : 'unadopted'
    return { state, activation: this.identity?.activation ?? 0 }
  }

  /** Greets a new guest, and has it mount its root unless it has one. */
  async boot(): Promise<void> {
    const bridge = await this.#verifiedBridge()
    if (!this.record.launch.snapshot?.memory && !this.guest.isWarm) await boot(bridge, this.guest)
  }

  async activate({ identity, history, env, keepStreams, network }: Activation): Promise<void> {
    if (identity.activation <= this.record.fencedThrough || identity.activation < (this.identity?.activation ?? 0)) {
      throw superseded(`activation ${identity.activation}`)
    }
    if (this.openBridge && isSameExecution(identity, this.identity)) return
    // A late repeat must not dial again: each transport has an activation of its own.
    if (this.guest.isVirtualMachine && identity.activation === this.identity?.activation) {
      throw superseded(`the transport of activation ${identity.activation}`)
    }
    // A bridge starts fenced, and only an activation or a save changes anything there.
    const isUntouched = !this.identity && this.record.fencedThrough === 0
    this.#update({ identity })
    if (!isUntouched) await this.#shut(refresh('activation'))
    const bridge = await this.#verifiedBridge()
    const present = { now: this.around.clock.now(), seed: randomBytes(32).toString('hex') }
    await Promise.all([
      this.#tellAgent('assume', { history, env, keepStreams, caCertificate: network.caCertificate, ...present }),
      this.guest.network.open(network),
    ])
    await Promise.all([this.#passLeaseOn(), bridge.call('open', { identity, egress: network.egress })])
    if (this.#bridge !== bridge) return
    this.openBridge = bridge
    if (this.guest.isVirtualMachine) void this.#reportMemoryKills(bridge, identity)
  }

  async checkpoint({ activation, snapshot, memory, fence }: Checkpoint): Promise<SnapshotRef> {
    if (activation < (this.identity?.activation ?? 0)) throw superseded(`activation ${activation}`)
    if (!fence && !this.openBridge) throw new BerthError('unavailable', 'the sandbox is not serving just now')
    const cutsTransport = memory && this.guest.isVirtualMachine
    if (fence || cutsTransport) {
      this.#update({ fencedThrough: Math.max(activation, this.record.fencedThrough) })
      await this.#shut(refresh('fenced'))
      // Memory can be saved without a bridge. One that cannot be reached must not live to freeze the guest.
      if (!this.#bridge) await this.#verifiedBridge().catch(() => this.guest.killBridge())
    }
    if (cutsTransport) await this.#hangUp()
    const exportDisk = memory ? undefined : () => this.#requireBridge().operate('exportDisk', { hold: fence })
    const save = () => this.guest.save({ snapshot, previous: this.record.lastSnapshot, exportDisk })
    const digest = await (fence || cutsTransport ? save() : this.#whileAwake(save))
    if (fence) this.guest.freeze()
    this.#update({ lastSnapshot: snapshot })
    return { id: snapshot, digest, memory, needs: memory ? this.guest.needs : undefined }
  }

  exportImage(): Stream {
    return this.#requireBridge().operate('exportImage', {})
  }

  extendLease(until: number): void {
    this.leaseEnds = Math.max(this.leaseEnds, until)
    this.#passLeaseOn()?.catch(() => {})
  }

  /** Stops it for good, at once. */
  end(reason: string): void {
    this.#death ??= reason
    this.#bridge?.cancelStreams(refresh('no_record'))
    this.#bridge?.close()
    this.guest.kill()
    this.around.alarm()
  }

  /** A frozen runtime cannot save itself. */
  async #whileAwake<T>(work: () => Promise<T>): Promise<T> {
    const bridge = this.#requireBridge()
    await this.#promptly(bridge.call('keepAwake', true))
    return work().finally(() => void bridge.call('keepAwake', false).catch(() => {}))
  }

  /** The user's processes stay frozen until the next activation has set the clock and reseeded the kernel. */
  async #hangUp(): Promise<void> {
    // A guest that does not help is saved all the same.
    await this.#tellAgent('hold', {}).catch(() => {})
    await this.#promptly(this.#bridge?.call('resetOutbound')).catch(() => {})
    this.#bridge?.close()
    this.guest.killBridge()
  }

  /** For as long as this activation is open. A lapse of the lease only fails the stream. */
  async #reportMemoryKills(bridge: BridgeConnection, identity: ExecutionIdentity): Promise<void> {
    while (this.openBridge === bridge && this.identity === identity) {
      const stream = bridge.operate('awaitMemoryKill', {})
      const isKill = await readToEnd(stream).then(
        () => true,
        () => false,
      )
      stream.abort(finished)
      if (isKill) this.#noteMemoryKill()
      await sleep(this.around.clock, SECOND)
    }
  }

  #noteMemoryKill(): void {
    const message = `its largest process group was killed at the limit of ${this.record.launch.resources.memoryMiB} MiB`
    this.around.notice({ kind: 'out_of_memory', detail: { message } })
  }

  #passLeaseOn(): Promise<void> | undefined {
    const keys = this.around.keys()
    return this.#bridge?.call('lease', { until: this.leaseEnds, keys }).then(() => {
      this.keyVersion = keys?.version ?? 0
    })
  }

  /** Closes it to callers. No input or output passes from the first line on. */
  async #shut(refusal: Refusal): Promise<void> {
    const bridge = this.#bridge
    this.openBridge = undefined
    bridge?.cancelStreams(refusal)
    await this.#promptly(bridge?.call('fence')).catch(() => bridge?.close())
  }

  async #verifiedBridge(): Promise<BridgeConnection> {
    try {
      if (this.#bridge) this.guest.verify()
      else if (!this.#bridgeIsLost) await this.#connect()
      return this.#requireBridge()
    } catch (error) {
      if (error instanceof Unverified) this.distrust = error.refusal
      this.#bridge?.close()
      this.#bridgeIsLost = true
      throw error
    }
  }

  async #connect(): Promise<void> {
    const service: ManagerCalls = {
      violation: async (what) => this.end(`its agent broke the protocol: ${what}`),
      resolve: (name) => this.guest.network.resolve(name),
      trustedRoots: async () => this.guest.network.trustedRoots,
      injection: this.around.injection,
      decided: async (detail) => this.around.notice({ kind: 'egress', detail }),
    }
    const { clock } = this.around
    if (this.#redialAt > clock.uptime()) await sleep(clock, this.#redialAt - clock.uptime())
    const bridge = new BridgeConnection(await this.guest.connect(), service, () => {
      if (!this.isFenced) this.#redialAt = Math.max(clock.uptime(), this.#redialAt + REDIAL_EVERY)
      this.#bridge = this.openBridge = undefined
      this.#bridgeIsLost ||= !this.guest.isVirtualMachine
      this.around.alarm()
    })
    this.#bridge = bridge
    const { sandbox, generation } = this.record.launch
    const serves = await this.#promptly(bridge.call('identify', { sandbox, generation }))
    if (serves?.sandbox !== sandbox) throw new Unverified(deny('sandbox'), 'the bridge serves another sandbox')
    if (serves.generation !== generation)
      throw new Unverified(refresh('generation'), 'the bridge serves another generation')
    await this.#promptly(bridge.call('release'))
  }

  #requireBridge(): BridgeConnection {
    if (!this.#bridge) throw new BerthError('unavailable', this.#death ?? "the sandbox's bridge is gone")
    return this.#bridge
  }

  async #tellAgent<Name extends ManagerOperation>(name: Name, args: Arguments[Name]): Promise<void> {
    const stream = this.#requireBridge().operate(name, args)
    await this.#promptly(readToEnd(stream)).finally(() => stream.abort(finished))
  }

  #promptly<T>(work: Promise<T> | undefined): Promise<T | undefined> {
    const late = () => new BerthError('unavailable', 'the sandbox did not answer in time')
    return within(this.around.clock, AGENT_DEADLINE, Promise.resolve(work), late)
  }

  #update(change: Partial<ResidentRecord>): void {
    if (this.#death) throw new BerthError('wrong_state', `the sandbox has ended: ${this.#death}`)
    const record = { ...this.record, ...change }
    this.around.persist(record)
    this.record = record
  }
}
