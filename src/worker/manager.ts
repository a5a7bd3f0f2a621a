import type { Clock } from '../common/clock.ts'
import { BerthError, messageOf } from '../common/errors.ts'
import { KeyedQueue } from '../common/keyed-queue.ts'
import { HOUR, SECOND } from '../common/limits.ts'
import type { Log } from '../common/log.ts'
import type { Placement, SandboxId } from '../identity/execution.ts'
import type { KeyBundle } from '../identity/key-bundle.ts'
import type { Generations } from '../storage/generations.ts'
import type {
  Activation,
  Checkpoint,
  ControlService,
  Health,
  Launch,
  Needs,
  Renewal,
  Resident,
  Surpassed,
} from '../wire/cluster-calls.ts'
import { Execution, type ResidentRecord, superseded } from './execution.ts'
import type { Guest, Host } from './host.ts'
import type { RecordStore } from './records.ts'

/** Far longer than a capability lasts, or a call can be under way. */
const RETIREMENT_KEPT = HOUR
const NOTICES_PER_RENEWAL = 1000

interface Dependencies {
  placement: Placement
  slots: number
  host: Host
  records: RecordStore
  generations: Pick<Generations, 'mark' | 'highest'>
  keys(): KeyBundle | undefined
  injection: ControlService['injection']
  clock: Clock
  log: Log
}

/** Holds this worker's executions. Calls may come twice or late: generations and activations only ever rise. */
export class SandboxManager {
  /** Called when the control plane should hear from this worker soon. */
  onAlarm: () => void = () => {}
  readonly #executions = new Map<SandboxId, Execution>()
  /** In order of retirement. */
  readonly #retired = new Map<SandboxId, { generation: number; at: number }>()
  readonly #queue = new KeyedQueue<SandboxId>()
  #notices: Renewal['notices'] = []
  #launching = 0
  #leaseEnds = 0

  constructor(private readonly deps: Dependencies) {}

  /** Takes over the guests of the last boot, closed to traffic, and removes all else that it left. */
  async recover(): Promise<void> {
    const records = this.deps.records.load().sort((a, b) => (a.retiredAt ?? 0) - (b.retiredAt ?? 0))
    const guests = await this.deps.host.adopt(records.filter(({ resident }) => resident))
    for (const { sandbox, generation, resident, retiredAt } of records) {
      const guest = guests.get(sandbox)
      if (resident && guest) this.#install(resident, guest)
      else this.#retired.set(sandbox, { generation, at: retiredAt ?? this.deps.clock.now() })
    }
  }

  get occupied(): number {
    return this.#executions.size + this.#launching
  }

  executionOf(sandbox: SandboxId): Execution | undefined {
    return this.#executions.get(sandbox)
  }

  async launch({ boot, ...launch }: Launch & { boot: number }): Promise<Needs | Surpassed> {
    const { sandbox, generation } = launch
    this.#requireBoot(boot)
    if (generation > 1 && this.#executions.get(sandbox)?.generation !== generation) {
      const highest = await this.deps.generations.highest(sandbox)
      if (highest >= generation) return { surpassedBy: highest }
    }
    if (this.#executions.has(sandbox)) void this.retire({ sandbox, generation: generation - 1 })
    await this.#queue.run(sandbox, async () => {
      const held = this.#executions.get(sandbox)
      if (held?.generation === generation) return
      if (held && held.generation > generation) throw superseded(`generation ${generation}`)
      if (held) await this.#destroy({ sandbox, generation: held.generation })
      await this.#start(launch).catch(async (error) => {
        await this.#destroy(launch)
        throw error
      })
    })
    return this.require(launch).guest.needs
  }

  async activate(activation: Activation): Promise<void> {
    const { identity } = activation
    this.#requireBoot(identity.placement.boot)
    const { sandbox, generation } = identity
    await this.#queue.run(sandbox, async () => {
      // Outside the database, so that an older copy of that cannot have this generation, or one before it, serve again.
      if (generation > 1 && !this.require(identity).identity) await this.deps.generations.mark(sandbox, generation)
      await this.require(identity).activate(activation)
    })
  }

  checkpoint(request: Checkpoint) {
    return this.#queue.run(request.sandbox, () => this.require(request).checkpoint(request))
  }

  /** Takes effect before it returns, whatever is under way. The promise is for the cleaning up, and never fails. */
  retire(resident: Resident): Promise<void> {
    const generations = new Set([this.#stop(resident), resident.generation])
    return this.#queue.run(resident.sandbox, async () => {
      for (const generation of generations) if (generation) await this.#destroy({ ...resident, generation })
    })
  }

  inspect({ sandbox, generation }: Resident): Health {
    const execution = this.#executions.get(sandbox)
    return execution?.generation === generation ? execution.health() : { state: 'dead', reason: NOT_HELD }
  }

  require({ sandbox, generation }: Resident): Execution {
    const execution = this.#executions.get(sandbox)
    if (execution?.generation !== generation) throw new BerthError('wrong_state', NOT_HELD)
    return execution
  }

  /** What to tell the control plane, and what to do with its answer. */
  report() {
    const held = [...this.#executions].map(([sandbox, execution]) => ({ sandbox, execution }))
    const residentOf = ({ sandbox, execution }: (typeof held)[number]) => ({
      sandbox,
      generation: execution.generation,
    })
    return {
      well: held
        .filter(({ execution }) => execution.openBridge)
        .map((each) => ({ ...residentOf(each), activation: each.execution.identity?.activation ?? 0 })),
      notices: this.#notices.splice(0),
      gatewayKeys: held.flatMap(({ execution }) => (execution.openBridge ? execution.keyVersion : [])),
      /** Only what was held before the question can be judged by the answer. */
      granted: (placed: Resident[], until: number) => {
        const wanted = new Map(placed.map(({ sandbox, generation }) => [sandbox, generation]))
        for (const resident of held.map(residentOf)) {
          if (wanted.get(resident.sandbox) !== resident.generation) void this.retire(resident)
        }
        this.#leaseEnds = Math.max(this.#leaseEnds, until)
        for (const [sandbox, execution] of this.#executions) {
          if (wanted.get(sandbox) === execution.generation) this.#extend(sandbox, execution, until)
        }
        this.#forgetOldRetirements()
      },
    }
  }

  /** Resolves once nothing is being started, saved or removed. */
  async settle(): Promise<void> {
    await Promise.all([...this.#retired.keys()].map((sandbox) => this.#queue.run(sandbox, async () => {})))
  }

  /** While a guest was frozen it may have been replaced, by a database that has since been restored from a backup. */
  #extend(sandbox: SandboxId, execution: Execution, until: number): void {
    const { generation, leaseEnds } = execution
    if (this.deps.clock.uptime() < leaseEnds) execution.extendLease(until)
    else {
      this.deps.generations.highest(sandbox).then(
        (highest) => (highest > generation ? this.retire({ sandbox, generation }) : execution.extendLease(until)),
        (error) => this.deps.log.warn({ sandbox, reason: messageOf(error) }, 'it stays frozen until the store answers'),
      )
    }
  }

  async #start(launch: Launch): Promise<void> {
    const { host, slots } = this.deps
    this.#requireUnretired(launch)
    if (this.occupied >= slots) throw new BerthError('unavailable', 'the worker is full')
    this.#launching++
    const guest = await host.start(launch).finally(() => this.#launching--)
    this.#requireUnretired(launch)
    const record = { launch, fencedThrough: 0, lastSnapshot: launch.snapshot?.id }
    const execution = this.#install(record, guest)
    await execution.boot()
    this.#requireUnretired(launch)
    // Safe, as the control plane granted this lease before it could have heard that the generation exists.
    execution.extendLease(this.#leaseEnds)
    this.#persist(record)
    this.#retired.delete(launch.sandbox)
  }

  #install(record: ResidentRecord, guest: Guest): Execution {
    const { sandbox, generation } = record.launch
    const execution: Execution = new Execution(record, guest, {
      clock: this.deps.clock,
      persist: (resident) => this.#persist(resident),
      alarm: () => this.#executions.get(sandbox) === execution && this.onAlarm(),
      notice: (notice) => {
        if (this.#notices.length === 0) this.deps.clock.after(SECOND, () => this.#notices.length > 0 && this.onAlarm())
        if (this.#notices.length < NOTICES_PER_RENEWAL) this.#notices.push({ sandbox, ...notice })
      },
      keys: this.deps.keys,
      injection: (host) => this.deps.injection({ sandbox, generation, host }),
    })
    this.#executions.set(sandbox, execution)
    return execution
  }

  #persist(resident: ResidentRecord): void {
    const { sandbox, generation } = resident.launch
    this.deps.records.put({ sandbox, generation, resident })
  }

  /** Refuses generations up to this one from now on. Returns the one that it stopped, if any. */
  #stop({ sandbox, generation }: Resident): number | undefined {
    const held = this.#executions.get(sandbox)
    if (held && held.generation > generation) return undefined
    this.#executions.delete(sandbox)
    held?.end('it was retired')
    if (generation > (this.#retired.get(sandbox)?.generation ?? 0)) {
      const at = this.deps.clock.now()
      this.#retired.delete(sandbox)
      this.#retired.set(sandbox, { generation, at })
      try {
        this.deps.records.put({ sandbox, generation, retiredAt: at })
      } catch (error) {
        // A full disk must not prevent the deletion that frees it. With its guest gone, the old record is inert.
        this.deps.log.warn({ sandbox, err: error }, 'could not record a retirement')
      }
    }
    return held?.generation
  }

  async #destroy(resident: Resident): Promise<void> {
    this.#stop(resident)
    await this.deps.host.destroy(resident).catch((err) => this.deps.log.error({ ...resident, err }, 'clean-up failed'))
  }

  #forgetOldRetirements(): void {
    for (const [sandbox, { at }] of this.#retired) {
      if (this.deps.clock.now() - at < RETIREMENT_KEPT) break
      this.#retired.delete(sandbox)
      if (!this.#executions.has(sandbox)) this.deps.records.remove(sandbox)
    }
  }

  #requireUnretired({ sandbox, generation }: Resident): void {
    if (generation <= (this.#retired.get(sandbox)?.generation ?? 0)) throw superseded(`generation ${generation}`)
  }

  #requireBoot(boot: number): void {
    if (boot !== this.deps.placement.boot) throw new BerthError('no_answer', 'the worker has restarted')
  }
}

const NOT_HELD = 'its worker no longer holds it'
