import { Hono } from 'hono'
import { z } from 'zod'
import { BerthError } from '../common/errors.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import { stateOf } from '../control/fleet-gauges.ts'
import type { Keyring } from '../control/keyring.ts'
import { isOnWorker } from '../control/lifecycle/machine.ts'
import type { Sandbox } from '../control/store/sandboxes.ts'
import { WorkerId } from '../identity/execution.ts'
import { type ApiContext, type ApiEnv, bodyOf, ownSandbox } from './api.ts'
import { operatorsOnly, owners, readers } from './permissions.ts'

const Move = z.strictObject({ worker: WorkerId.optional() })
const Recover = z.strictObject({ snapshot: z.string().optional() })

/** Berth's own routes for sandboxes and workers. */
export function berthApi(control: ControlPlane, keyring: Keyring) {
  const { fleet, lifecycle, templates, timeline, caretaker } = control

  async function execution({ id, state }: Sandbox) {
    const { phase, generation, activation, placement } = state
    if (!isOnWorker(phase)) throw new BerthError('wrong_state', `sandbox ${id} is ${phase.name}, and has no execution`)
    const worker = await fleet.get(placement.worker)
    const { substrate, podUid } = placement
    const condition = fleet.isLive(worker) ? phase.name : 'unreachable'
    const runtime = state.needs?.runtime ?? worker.offer.runtimes[0]
    return { generation, worker: worker.id, substrate, runtime, activation, podUid, state: condition }
  }

  async function chosenSnapshot(c: ApiContext, sandbox: Sandbox) {
    const { snapshot } = await bodyOf(c, Recover)
    if (snapshot === undefined || snapshot === sandbox.state.snapshot?.id) return undefined
    const template = await templates.get(sandbox.tenant, snapshot)
    if (template.source !== sandbox.id)
      throw new BerthError('invalid_argument', `${snapshot} is not a snapshot of this sandbox`)
    return template.snapshot
  }

  const workers = async () =>
    (await fleet.list()).map((worker) => ({
      id: worker.id,
      runtime: worker.offer.runtimes[0],
      substrate: worker.placement.substrate,
      address: worker.address,
      state: stateOf(fleet, worker),
      boot: worker.placement.boot,
      sandboxes: worker.sandboxes,
      slots: worker.slots,
      leaseEndsAt: new Date(worker.leaseEnds),
    }))

  async function drain(c: ApiContext, draining: boolean) {
    const { id } = await fleet.get(c.req.param('id') ?? '')
    await (draining ? caretaker.evacuate(id) : fleet.setDraining(id, false))
    return c.json((await workers()).find((worker) => worker.id === id))
  }

  return new Hono<ApiEnv>()
    .get('/sandboxes/:id/execution', readers, async (c) => c.json(await execution(await ownSandbox(c, control))))
    .post('/sandboxes/:id/move', owners, async (c) => {
      const [{ id }, { worker }] = [await ownSandbox(c, control), await bodyOf(c, Move)]
      return c.json(await execution(await lifecycle.move(id, worker)))
    })
    .post('/sandboxes/:id/recover', owners, async (c) => {
      const sandbox = await ownSandbox(c, control)
      return c.json(await execution(await lifecycle.recover(sandbox.id, await chosenSnapshot(c, sandbox))))
    })
    .get('/sandboxes/:id/events', readers, async (c) => {
      const events = await timeline.read((await ownSandbox(c, control, { evenEnded: true })).id)
      return c.json(events.map((event) => ({ ...event, at: new Date(event.at) })))
    })

    .get('/workers', operatorsOnly, async (c) => c.json(await workers()))
    .post('/workers/:id/drain', operatorsOnly, (c) => drain(c, true))
    .delete('/workers/:id/drain', operatorsOnly, (c) => drain(c, false))

    .get('/signing-keys', operatorsOnly, async (c) => c.json(await keyring.status()))
    .post('/signing-keys/rotate', operatorsOnly, async (c) => {
      await keyring.rotate()
      return c.json(await keyring.status(), 202)
    })
}
