import type { State } from '../../../src/control/lifecycle/machine.ts'
import { type Commit, sqlite } from '../database.ts'
import { EPOCH, type World } from '../world.ts'

const ABSENT = ['paused', 'lost', 'ended']

const sandboxRows = sqlite.prepare<{ id: string; state_json: string }, []>('SELECT id, state_json FROM sandboxes')
const templateUsing = sqlite.prepare('SELECT id FROM templates WHERE snapshot_id = ?')

export const currentStates = () =>
  new Map(sandboxRows.all().map((row) => [row.id, JSON.parse(row.state_json) as State]))

/** The rules for what the control plane commits. */
export class StateRules {
  /** Sandboxes to which someone did what excuses an end, a loss or a rollback. */
  readonly killed = new Set<string>()
  readonly crashed = new Set<string>()
  readonly recovered = new Set<string>()
  /** When each sandbox was last paused, lost or ended; infinite while it still is. */
  readonly #lastAbsent = new Map<string, number>()

  constructor(private readonly world: World) {}

  committed({ id, before, after, epochStep, endsAt }: Commit): { isRollback: boolean } {
    const { world } = this
    const { phase, generation, activation, placement } = after
    const reason = 'reason' in phase ? phase.reason : ''
    world.note(`${id} is ${phase.name} as ${generation}.${activation} on ${placement.worker} ${reason}`)
    if (ABSENT.includes(phase.name)) this.#lastAbsent.set(id, Infinity)
    else if (ABSENT.includes(before.phase.name)) this.#lastAbsent.set(id, world.now)
    const isForward = (generation - before.generation || activation - before.activation) >= 0
    world.check(
      epochStep === 1 && isForward && before.phase.name !== 'ended',
      'each commit builds on the last',
      `${id} was ${before.phase.name} as ${before.generation}.${before.activation}`,
    )

    if (reason.includes('timeout')) {
      world.check(endsAt <= EPOCH + world.now + 1, 'no timeout comes early', `${id} had time left`)
    } else if (reason) {
      const neverStarted = before.phase.name === 'starting' && !before.phase.otherwise
      const wasKilled = phase.name === 'ended' && this.killed.has(id)
      world.check(neverStarted || wasKilled || this.crashed.has(id), 'no sandbox is lost', `${id}: ${reason}`)
    }

    const isPublished = before.phase.name === 'saving' && before.phase.snapshot === after.snapshot?.id
    const isRollback = after.history !== before.history && !isPublished
    world.check(!isRollback || this.recovered.has(id), 'only a recover rolls back', id)
    return { isRollback }
  }

  wasAbsentSince(id: string, time: number): boolean {
    return (this.#lastAbsent.get(id) ?? -Infinity) >= time
  }

  swept(snapshot: string): void {
    const uses = ({ phase, snapshot: last }: State) =>
      last?.id === snapshot || (phase.name === 'saving' && phase.snapshot === snapshot)
    const isReferenced = [...currentStates().values()].some(uses) || templateUsing.get(snapshot)
    this.world.note(`snapshot ${snapshot} is swept`)
    this.world.check(!isReferenced, 'nothing referenced is swept', `snapshot ${snapshot}`)
  }
}
