import { inParallel } from '../../src/common/in-parallel.ts'
import { seededDraws } from '../support/seeded.ts'
import type { Server } from '../support/server.ts'
import { StandInEdge, type Target } from '../support/stand-in-edge.ts'
import { Mover } from './mover.ts'
import { IDENTITY, LEDGER, Subject } from './subject.ts'
import type { Plan, Tally } from './tally.ts'

type Step = 'reads' | 'appends' | 'commands' | 'stale' | 'move'
type Draw = (below: number) => number

const STALE_PER_ROUND = 10
const WORKERS = ['w1', 'w2']

/** A round is one move and its share of everything else, shuffled. The move is early enough to meet the traffic. */
function roundOf(plan: Plan, round: number, draw: Draw): Step[] {
  const share = (total: number) =>
    Math.floor((total * (round + 1)) / plan.moves) - Math.floor((total * round) / plan.moves)
  const many = (step: Step, count: number) => Array<Step>(count).fill(step)
  const steps = [
    ...many('reads', share(plan.operations - plan.appends - plan.commands)),
    ...many('appends', share(plan.appends)),
    ...many('commands', share(plan.commands)),
    ...many('stale', STALE_PER_ROUND),
  ]
  for (let last = steps.length - 1; last > 0; last--) {
    const other = draw(last + 1)
    ;[steps[last], steps[other]] = [steps[other] as Step, steps[last] as Step]
  }
  return steps.toSpliced(draw(Math.ceil(steps.length / 4)), 0, 'move')
}

/** Presents a valid, unexpired capability for an execution that has been replaced, to read or to write. */
export async function presentStale(edge: StandInEdge, stale: Target, draw: Draw, tally: Tally): Promise<void> {
  const options = { worker: WORKERS[draw(WORKERS.length)] }
  const command = { cmd: '/bin/sh', args: ['-c', `echo stale >>${LEDGER}`], envs: {} }
  const outcome = await (draw(2)
    ? edge.present(stale, 'readFile', { path: IDENTITY }, options)
    : edge.present(stale, 'startProcess', { command, stdin: false }, options))
  tally.done.staleRoutes++
  if (outcome.verdict === 'RefreshRoute' && !outcome.forwarded) return
  tally.fault('staleUnrefused', `${JSON.stringify(stale.execution)} got ${outcome.verdict} from ${options.worker}`)
}

async function soakOne(server: Server, edge: StandInEdge, plan: Plan, index: number, tally: Tally): Promise<void> {
  const subject = await Subject.start(server, tally)
  const mover = new Mover(subject)
  const connections = Array.from({ length: plan.connections }, () => subject.connect())
  const replaced: Target[] = []
  const drawStale = seededDraws(`${plan.seed} stale ${index}`)

  const move = async (seed: string) => {
    const source = edge.capture(subject.sandbox)
    await mover.move(seed)
    if (edge.capture(subject.sandbox).execution.generation === source.execution.generation) return
    replaced.push(source)
    await presentStale(edge, source, drawStale, tally)
  }

  try {
    for (let round = index; round < plan.moves; round += plan.sandboxes) {
      const seed = `${plan.seed} ${round}`
      const steps = roundOf(plan, round, seededDraws(seed)).values()
      let moved: Promise<void> | undefined
      await inParallel(connections, connections.length, async (connection) => {
        for (let step = steps.next().value; step; step = steps.next().value) {
          if (step === 'move') moved = move(seed)
          else if (step !== 'stale') await subject.perform(step, connection)
          else if (replaced.length > 0)
            await presentStale(edge, replaced[drawStale(replaced.length)] as Target, drawStale, tally)
        }
      })
      await moved
    }
    await subject.audit()
  } finally {
    for (const connection of connections) connection.close()
    await mover.close()
  }
}

/** The seed decides what is sent, and in what order. How the sandboxes' work interleaves is up to the machine. */
export async function soak(server: Server, plan: Plan, tally: Tally): Promise<void> {
  using edge = new StandInEdge(server)
  await inParallel(Array(plan.sandboxes).keys(), plan.sandboxes, (index) => soakOne(server, edge, plan, index, tally))
}
