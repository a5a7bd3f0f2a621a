import type { Authorization } from '../../../src/control/authority.ts'
import { type Capability, decodeCapability } from '../../../src/identity/capability.ts'
import { capabilityOf, type Frame, FrameType, jsonOf, typeOf } from '../../../src/wire/frame.ts'
import type { Opening } from '../../../src/wire/operations.ts'
import { sqlite } from '../database.ts'
import type { Resident } from '../guest.ts'
import { EPOCH, type World } from '../world.ts'

const leaseOf = sqlite.prepare<{ lease_ends: number }, [string]>('SELECT lease_ends FROM workers WHERE id = ?')
export const leaseEndOf = (worker: string) => leaseOf.get(worker)?.lease_ends ?? 0
const recordOf = ({ machine, launch }: Resident) => machine.records.get(launch.sandbox)?.resident

/** The rules for which execution may serve, and whom. */
export class ExecutionRules {
  readonly #residents: Resident[] = []
  /** For each sandbox, the latest generation to have served, and who has served from each of its snapshots. */
  readonly #latest = new Map<string, number>()
  readonly #consumers = new Map<string, Map<string, Resident>>()
  readonly #activations = new Map<Resident, number>()
  readonly #histories = new Map<string, string>()
  readonly #authorizedExpiries = new Set<string>()

  constructor(
    private readonly world: World,
    private readonly leaseMs: number,
  ) {}

  authorized({ sandbox, at }: Authorization): void {
    this.#authorizedExpiries.add(`${sandbox} ${Math.floor(at + 120_000)}`)
  }

  launched(resident: Resident): void {
    const { sandbox, generation } = resident.launch
    this.world.note(`${resident.name} is launched`)
    const earlier = this.#residentsOf(sandbox).find(
      ({ machine, launch }) =>
        machine === resident.machine && launch.generation >= generation && this.#hasServed(launch),
    )
    this.world.check(!earlier, 'generations never go back', `${resident.name} came after ${earlier?.name}`)
    this.#residents.push(resident)
  }

  rolledBack(sandbox: string): void {
    const serving = this.#residentsOf(sandbox).find(({ isServing }) => isServing)
    this.world.check(!serving, 'one execution at a time', `${serving?.name} still serves at the rollback`)
    this.#consumers.delete(sandbox)
  }

  /** Called whenever it may have begun to serve. */
  mayServe(resident: Resident): void {
    if (!resident.isServing) return
    const { sandbox, generation, snapshot } = resident.launch
    this.world.note(`${resident.name} serves`)
    const rival = this.#residentsOf(sandbox).find((other) => other !== resident && other.isServing)
    this.world.check(!rival, 'one execution at a time', `${resident.name} serves beside ${rival?.name}`)
    this.world.check(
      generation >= (this.#latest.get(sandbox) ?? 0),
      'one execution at a time',
      `${resident.name} is back`,
    )
    const isFirstTime = this.#latest.get(sandbox) !== generation
    this.#latest.set(sandbox, generation)
    if (!snapshot || !isFirstTime) return
    const consumers = this.#consumers.get(sandbox) ?? new Map<string, Resident>()
    this.world.check(!consumers.has(snapshot.id), 'a snapshot is consumed once', `${resident.name}, ${snapshot.id}`)
    this.#consumers.set(sandbox, consumers.set(snapshot.id, resident))
  }

  /** Judges all that a manager sends on one connection to a bridge. */
  watchManager(resident: Resident): (frame: Frame) => void {
    let openAs: number | undefined
    return (frame) => {
      if (typeOf(frame) === FrameType.open && capabilityOf(frame)) {
        this.#forwarded(resident, decodeCapability(capabilityOf(frame))?.capability as Capability, openAs)
      }
      if (typeOf(frame) === FrameType.open) this.#opened(jsonOf(frame) as Opening)
      if (typeOf(frame) !== FrameType.call) return
      const { method, request } = jsonOf(frame) as { method: string; request: { until: number } }
      const { identity, fencedThrough = 0 } = recordOf(resident) ?? {}
      const activation = identity?.activation ?? 0
      if (method === 'lease') this.#leased(resident, request.until)
      else if (method === 'fence') {
        const isUnchanged = activation === openAs && activation > fencedThrough
        this.world.check(!isUnchanged, 'a handoff keeps the route and streams', `${resident.name} was cut off`)
        openAs = undefined
      } else if (method === 'open') {
        const last = this.#activations.get(resident) ?? 0
        const isStale =
          activation <= fencedThrough || activation < last || (resident.isVirtualMachine && activation === last)
        this.world.check(!isStale, 'a stale activation never serves', `${resident.name} opened as ${activation}`)
        this.#activations.set(resident, activation)
        openAs = activation
      }
    }
  }

  #forwarded(resident: Resident, { execution, expires }: Capability, activation: number | undefined): void {
    const { machine, launch } = resident
    const { placement } = execution
    const selected = [execution.sandbox, execution.generation, execution.activation, placement.worker, placement.boot]
    const reached = [launch.sandbox, launch.generation, activation, machine.id, machine.boot]
    this.world.check(
      `${selected}` === `${reached}`,
      'only the selected execution answers',
      `${selected} got ${reached}`,
    )
    this.world.check(
      this.#authorizedExpiries.has(`${launch.sandbox} ${expires}`),
      'repair never extends an authorization',
      `a capability for ${resident.name} outlasts the one that was authorized`,
    )
  }

  #opened({ name }: Opening): void {
    if (!name) return
    const stream = `stream ${name.number} of ${name.edge.name}.${name.edge.boot}`
    const first = this.#histories.get(stream) ?? name.history
    this.#histories.set(stream, first)
    this.world.check(name.history === first, 'an open runs only in its own history', stream)
  }

  /** The margin hides a lease that is a little too long, unless a recover happens to fall just there. */
  #leased({ machine, name }: Resident, until: number): void {
    const overrun = EPOCH + until / machine.drift.rate - leaseEndOf(machine.id)
    this.world.check(overrun <= this.leaseMs / 6, 'a lease ends first at the worker', `${name}, by ${overrun} ms`)
  }

  #hasServed({ sandbox, generation }: Resident['launch']): boolean {
    return generation <= (this.#latest.get(sandbox) ?? 0)
  }

  #residentsOf(sandbox: string): Resident[] {
    return this.#residents.filter(({ launch }) => launch.sandbox === sandbox)
  }
}
