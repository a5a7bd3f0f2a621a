import { expect, test } from 'bun:test'
import fc from 'fast-check'
import * as machine from '../../src/control/lifecycle/machine.ts'
import type { Placement, WorkerId } from '../../src/identity/execution.ts'

type State = machine.State
type Step = { event: string; before: State; after: State }

const paused: machine.Paused = { name: 'paused', wake: true, remainingMs: 1 }
const placements = fc.record({
  worker: fc.constantFrom(...(['a', 'b', 'c'] as WorkerId[])),
  boot: fc.integer({ min: 1, max: 3 }),
  substrate: fc.constant('direct' as const),
})
const choices = fc.record({ pick: fc.nat(), placement: placements, yes: fc.boolean(), memory: fc.boolean() })
type Choice = { pick: number; placement: Placement; yes: boolean; memory: boolean }

/** The events that the control plane may bring about in each phase, and where each leads. */
function eventsIn(state: State, { placement, yes, memory }: Choice, id: string): Record<string, State> {
  const { phase, snapshot } = state
  const reactivated = machine.reactivated(state, { ...state.placement, boot: placement.boot })
  const saving = machine.saving(state, { snapshot: id, memory, paused, moveTo: yes ? placement.worker : undefined })
  const died = machine.died(state, 'it crashed', yes)
  const rollback = snapshot && { rolledBack: machine.rolledBack(state, snapshot, id, paused) }
  switch (phase.name) {
    case 'starting':
      return { reactivated, launchFailed: machine.launchFailed(state, yes ? placement : undefined, 'no room') }
    case 'activating':
      return { activated: machine.activated(state), reactivated, saving, died, ...rollback }
    case 'running':
      return { saving, reactivated, died, ...rollback }
    case 'saving': {
      const taken = { id: phase.snapshot, digest: '', memory: phase.memory }
      return { saved: machine.saved(state, taken, phase.moveTo && placement, id), reactivated, ...rollback }
    }
    case 'paused':
      return { resumed: machine.resumed(state, phase, placement) }
    case 'lost':
      return { ended: machine.ended(state, 'it was killed'), ...rollback }
    case 'ended':
      return {}
  }
}

const lives = fc.tuple(placements, fc.array(choices, { minLength: 10, maxLength: 60 })).map(([placement, all]) => {
  let before = machine.created(placement, 'first', undefined)
  return all.flatMap((choice, index): Step[] => {
    const events = Object.entries(eventsIn(before, choice, `id${index}`))
    const [event, after] = events[choice.pick % events.length] ?? []
    if (!event || !after) return []
    const step = { event, before, after }
    before = after
    return [step]
  })
})

const inEveryLife = (holds: (steps: Step[]) => void) => () =>
  fc.assert(fc.property(lives, holds), { seed: 7, numRuns: 500 })

test(
  'no generation or activation is issued twice, and neither goes back',
  inEveryLife((steps) => {
    for (const { before, after } of steps) {
      if (after.phase.name === 'starting')
        expect([after.generation, after.activation]).toEqual([before.generation + 1, 0])
      else {
        const activation = before.activation + Number(after.phase.name === 'activating')
        expect([after.generation, after.activation]).toEqual([before.generation, activation])
      }
    }
  }),
)

test(
  'a snapshot that a guest has run from is restored again only after a rollback',
  inEveryLife((steps) => {
    const consumed = new Set<string | undefined>()
    for (const { event, after } of steps) {
      if (event === 'rolledBack') consumed.clear()
      if (after.phase.name === 'starting') expect(consumed).not.toContain(after.snapshot?.id)
      if (after.phase.name === 'activating') consumed.add(after.snapshot?.id)
    }
  }),
)

test(
  'the history changes exactly when memory does not continue',
  inEveryLife((steps) => {
    for (const { event, before, after } of steps) {
      const losesMemory = event === 'rolledBack' || (event === 'saved' && !after.snapshot?.memory)
      expect(after.history !== before.history).toBe(losesMemory)
    }
  }),
)

test(
  'a failed save or launch never ends a sandbox that has run, and a paused one always has its snapshot',
  inEveryLife((steps) => {
    let hasRun = false
    for (const { event, after } of steps) {
      if (after.phase.name === 'ended' && hasRun) expect(['died', 'ended']).toContain(event)
      if (after.phase.name === 'paused') expect(after.snapshot).toBeDefined()
      hasRun ||= after.phase.name === 'activating'
    }
  }),
)

test('a dead sandbox is kept only if there is a snapshot to go back to', () => {
  const placement: Placement = { worker: 'a' as WorkerId, boot: 1, substrate: 'direct' }
  const fresh = machine.created(placement, 'first', undefined)
  const restored = machine.created(placement, 'first', { id: 'one', digest: '', memory: true })
  const fates = [machine.died(fresh, '', false), machine.died(fresh, '', true), machine.died(restored, '', false)]
  expect(fates.map(({ phase }) => phase.name)).toEqual(['ended', 'lost', 'lost'])
})
