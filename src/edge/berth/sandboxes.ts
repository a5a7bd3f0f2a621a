import { restartIfBooted } from '../../builds/creation.ts'
import { BerthError } from '../../common/errors.ts'
import type { Worker } from '../../control/fleet.ts'
import { isOnWorker } from '../../control/lifecycle/machine.ts'
import { listSandboxes, type Sandbox } from '../../control/store/sandboxes.ts'
import { ownSandbox } from '../api.ts'
import { cursorOf } from '../e2b/fields.ts'
import { phasesOf } from '../e2b/views.ts'
import type { EdgeParts } from '../edge.ts'
import { type Handlers, timeView } from './serve.ts'
import type * as shapes from './shapes.ts'

export function sandboxHandlers({ control, builds, origin, domain }: EdgeParts) {
  const { db, fleet, lifecycle, templates, timeline, authority } = control

  function executionView({ state }: Sandbox, worker: Worker) {
    const { phase, generation, activation, placement } = state
    const { substrate, podUid } = placement
    const condition = fleet.isLive(worker) ? phase.name : ('unreachable' as const)
    const runtime = state.needs?.runtime ?? worker.offer.runtimes[0]
    return { generation, worker: worker.id, substrate, runtime, activation, podUid, state: condition }
  }

  async function execution(sandbox: Sandbox) {
    const { phase, placement } = sandbox.state
    if (!isOnWorker(phase))
      throw new BerthError('wrong_state', `sandbox ${sandbox.id} is ${phase.name}, and has no execution`)
    return executionView(sandbox, await fleet.get(placement.worker))
  }

  async function view(sandbox: Sandbox, workers = new Map<string, Promise<Worker>>()): Promise<shapes.Sandbox> {
    const { id, spec, state } = sandbox
    const worker = isOnWorker(state.phase) && workers.getOrInsertComputed(state.placement.worker, (id) => fleet.get(id))
    const execution = worker ? executionView(sandbox, await worker) : undefined
    return {
      id,
      template: spec.alias ?? sandbox.template,
      state: execution?.state ?? state.phase.name,
      reason: 'reason' in state.phase ? state.phase.reason : undefined,
      execution,
      ...spec.resources,
      metadata: spec.metadata,
      hasPrivatePorts: authority.hasPrivatePorts(sandbox),
      startedAt: timeView(sandbox.startedAt),
      endsAt: timeView(sandbox.endsAt),
    }
  }

  async function snapshotOf(sandbox: Sandbox, name: string | undefined) {
    if (name === undefined || name === sandbox.state.snapshot?.id) return undefined
    const template = await templates.get(sandbox.tenant, name)
    if (template.source !== sandbox.id)
      throw new BerthError('invalid_argument', `${name} is not a snapshot of this sandbox`)
    return template.snapshot
  }

  return {
    'GET /sandboxes': async (c, { query: { limit, nextToken } }) => {
      const phases = [...phasesOf.running, ...phasesOf.paused]
      const filter = { phases, metadata: {}, order: 'desc', after: nextToken, limit: limit + 1 } as const
      const found = await listSandboxes(db, c.var.key.tenant, filter)
      const [last, workers] = [found[limit] && found[limit - 1], new Map()]
      return {
        sandboxes: await Promise.all(found.slice(0, limit).map((sandbox) => view(sandbox, workers))),
        nextToken: last && cursorOf(last.startedAt, last.id),
      }
    },
    'GET /sandboxes/{id}': async (c) => view(await ownSandbox(c, control, { evenEnded: true })),
    'GET /sandboxes/{id}/execution': async (c) => execution(await ownSandbox(c, control)),
    'GET /sandboxes/{id}/events': async (c) => {
      const events = await timeline.read((await ownSandbox(c, control, { evenEnded: true })).id)
      return events.map((event) => ({ ...event, at: timeView(event.at) }) as shapes.Event)
    },
    'POST /sandboxes/{id}/access': async (c) => {
      const sandbox = await ownSandbox(c, control)
      return {
        accessToken: await authority.issueToken(sandbox.id, c.var.key.id),
        trafficToken: authority.trafficToken(sandbox, c.var.key.id),
        portOrigin: `${new URL(origin()).protocol}//PORT-${sandbox.id}.${domain()}`,
      }
    },
    'POST /sandboxes/{id}/move': async (c, { body }) =>
      execution(await lifecycle.move((await ownSandbox(c, control)).id, body.worker)),
    'POST /sandboxes/{id}/recover': async (c, { body }) => {
      const sandbox = await ownSandbox(c, control)
      const recovered = await lifecycle.recover(sandbox.id, await snapshotOf(sandbox, body.snapshot))
      await restartIfBooted(builds.parts, c.var.key, recovered)
      return execution(recovered)
    },
  } satisfies Partial<Handlers>
}
