import type { Commit } from '../database.ts'
import type { World } from '../world.ts'
import { DataRules } from './data.ts'
import { ExecutionRules } from './executions.ts'
import { StateRules } from './states.ts'

/** Sees everything, in true time, and holds the run to the rules. It shares no logic with the code that it judges. */
export class Oracle {
  readonly states: StateRules
  readonly executions: ExecutionRules
  readonly data: DataRules

  constructor(world: World, leaseMs: number) {
    this.states = new StateRules(world)
    this.executions = new ExecutionRules(world, leaseMs)
    this.data = new DataRules(world)
  }

  committed(commit: Commit): void {
    if (!this.states.committed(commit).isRollback) return
    this.executions.rolledBack(commit.id)
    this.data.rolledBack(commit.id)
  }
}
