import type { ExecutionIdentity, Placement, SandboxId, WorkerId } from '../../identity/execution.ts'
import type { Needs, SnapshotRef } from '../../wire/cluster-calls.ts'

// A sandbox's lifecycle, as pure transitions. Each state is committed before the worker call that it stands for,
// so whoever reads it after a crash knows what to do next.
//
//   starting -> activating -> running -> saving -> paused -> starting
//                   ^                      |  \--> starting (a move)
//                   \----------------------/ (the save failed)

export type Paused = {
  name: 'paused'
  /** Whether any request resumes it, or only `connect`. */
  wake: boolean
  /** What was left of its time. */
  remainingMs: number
  /** Its owner has chosen to go back to this snapshot. */
  isRollback?: boolean
}

export type Phase =
  /** A generation is being launched, closed to traffic. Its snapshot is not yet consumed. */
  | {
      name: 'starting'
      keepStreams: boolean
      tried: WorkerId[]
      otherwise: Paused | undefined
      isFromTemplate?: boolean
    }
  /** From here on the guest may have had input, so restoring its snapshot again would be a rollback. */
  | { name: 'activating'; keepStreams: boolean }
  | { name: 'running' }
  /** The activation is being fenced and saved. If `moveTo` is unset, or nothing can start it, it rests as `paused`. */
  | { name: 'saving'; snapshot: string; memory: boolean; moveTo?: WorkerId; paused: Paused }
  | Paused
  /** Its guest is gone, and its owner may go back to a snapshot. */
  | { name: 'lost'; reason: string }
  | { name: 'ended'; reason: string }

export interface State {
  phase: Phase
  generation: number
  activation: number
  /** Where this generation is, or last was. */
  placement: Placement
  /** Changes whenever the guest's memory does not continue from what callers last saw. */
  history: string
  snapshot?: SnapshotRef
  /** Those of the last generation that was launched. */
  needs?: Needs
}

export const isUnderWay = ({ name }: Phase) => name === 'starting' || name === 'activating' || name === 'saving'
export const isOnWorker = (phase: Phase) => isUnderWay(phase) || phase.name === 'running'

export const identityOf = (sandbox: SandboxId, { generation, placement, activation }: State): ExecutionIdentity => ({
  sandbox,
  generation,
  placement,
  activation,
})

export function created(
  placement: Placement,
  history: string,
  snapshot: SnapshotRef | undefined,
  isFromTemplate?: boolean,
): State {
  const phase: Phase = { name: 'starting', keepStreams: false, tried: [], otherwise: undefined, isFromTemplate }
  return { phase, generation: 1, activation: 0, placement, history, snapshot }
}

function nextGeneration(state: State, placement: Placement, phase: Phase & { name: 'starting' }): State {
  return { ...state, phase, generation: state.generation + 1, activation: 0, placement }
}

export const resumed = (state: State, paused: Paused, placement: Placement): State =>
  nextGeneration(state, placement, { name: 'starting', keepStreams: false, tried: [], otherwise: paused })

/** Only for a generation that can no longer serve: it is dead, or its worker's lease and the margin have passed. */
export const rolledBack = (state: State, snapshot: SnapshotRef, history: string, paused: Paused): State => ({
  ...state,
  phase: paused,
  snapshot,
  history,
})

/** The generation that failed was never activated, so the next need not wait for its lease. */
export function launchFailed(state: State, next: Placement | undefined, reason: string): State {
  const { phase } = state
  if (phase.name !== 'starting') return state
  if (next) return nextGeneration(state, next, { ...phase, tried: [...phase.tried, state.placement.worker] })
  return phase.otherwise ? { ...state, phase: phase.otherwise } : ended(state, `it could not be started: ${reason}`)
}

/** The database is older than what has run. Going on from its snapshot would be a rollback, which is the owner's choice. */
export function surpassed(state: State, generation: number): State {
  const { phase, placement } = state
  if (phase.name === 'starting' && phase.otherwise?.isRollback)
    return nextGeneration({ ...state, generation }, placement, phase)
  const reason = `it has run as generation ${generation} since the database's record of it`
  return { ...state, generation, phase: { name: 'lost', reason } }
}

/** After a launch, a restart of the worker, or an abandoned save. An activation is never used twice. */
export function reactivated(state: State, placement = state.placement): State {
  const keepStreams = 'keepStreams' in state.phase ? state.phase.keepStreams : true
  return { ...state, phase: { name: 'activating', keepStreams }, activation: state.activation + 1, placement }
}

export const activated = (state: State): State => ({ ...state, phase: { name: 'running' } })

export const saving = (state: State, plan: Omit<Phase & { name: 'saving' }, 'name'>): State => ({
  ...state,
  phase: { name: 'saving', ...plan },
})

/** Publishes the snapshot. The worker's answer confirmed the fence, so the next generation may start at once. */
export function saved(state: State, snapshot: SnapshotRef, target: Placement | undefined, newHistory: string): State {
  const { phase } = state
  if (phase.name !== 'saving') return state
  const published = { ...state, snapshot, history: snapshot.memory ? state.history : newHistory }
  if (!target) return { ...published, phase: phase.paused }
  return nextGeneration(published, target, { name: 'starting', keepStreams: true, tried: [], otherwise: phase.paused })
}

/** It is kept only if there is something to go back to: its last snapshot, or one that its owner took. */
export const died = (state: State, reason: string, ownerHasSnapshot: boolean): State =>
  state.snapshot || ownerHasSnapshot ? { ...state, phase: { name: 'lost', reason } } : ended(state, reason)

export const ended = (state: State, reason: string): State => ({
  ...state,
  phase: { name: 'ended', reason },
  snapshot: undefined,
})
