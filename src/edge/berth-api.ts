import { Hono, type MiddlewareHandler } from 'hono'
import { z } from 'zod'
import { BerthError, messageOf } from '../common/errors.ts'
import { parse } from '../common/parse.ts'
import { generateApiKey, hashApiKey } from '../control/api-keys.ts'
import { type AuthorityKeys, certify } from '../control/certificates.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import { isOnWorker } from '../control/lifecycle/machine.ts'
import type { Sandbox } from '../control/store/sandboxes.ts'
import { WorkerId } from '../identity/execution.ts'
import { type ApiContext, type ApiEnv, bodyOf, ownSandbox } from './api.ts'

const Move = z.strictObject({ worker: WorkerId.optional() })
const Recover = z.strictObject({ snapshot: z.string().optional() })
const NewKey = z.strictObject({
  tenant: z.string().regex(/^[a-z0-9][a-z0-9-]{0,62}$/, 'use up to 63 lower-case letters, digits and hyphens'),
  operator: z.boolean().default(false),
})
const Enrolment = z.strictObject({ publicKey: z.base64().max(2000) })

const operatorsOnly: MiddlewareHandler<ApiEnv> = (c, next) => {
  if (!c.var.key.operator) throw new BerthError('permission_denied', "this needs an operator's key")
  return next()
}

/** The routes under /berth/v1. */
export function berthApi(control: ControlPlane, clusterAuthority: AuthorityKeys) {
  const { fleet, lifecycle, templates, timeline, caretaker, apiKeys } = control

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
      state: !fleet.isLive(worker) ? 'unreachable' : worker.draining ? 'draining' : 'ready',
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
    .get('/sandboxes/:id/execution', async (c) => c.json(await execution(await ownSandbox(c, control))))
    .post('/sandboxes/:id/move', async (c) => {
      const [{ id }, { worker }] = [await ownSandbox(c, control), await bodyOf(c, Move)]
      return c.json(await execution(await lifecycle.move(id, worker)))
    })
    .post('/sandboxes/:id/recover', async (c) => {
      const sandbox = await ownSandbox(c, control)
      return c.json(await execution(await lifecycle.recover(sandbox.id, await chosenSnapshot(c, sandbox))))
    })
    .get('/sandboxes/:id/events', async (c) => {
      const events = await timeline.read((await ownSandbox(c, control, { evenEnded: true })).id)
      return c.json(events.map((event) => ({ ...event, at: new Date(event.at) })))
    })

    .get('/workers', operatorsOnly, async (c) => c.json(await workers()))
    .post('/workers/:id/drain', operatorsOnly, (c) => drain(c, true))
    .delete('/workers/:id/drain', operatorsOnly, (c) => drain(c, false))
    .post('/workers/:id/certificate', operatorsOnly, async (c) => {
      const worker = parse(WorkerId, c.req.param('id'), 'worker name')
      const { publicKey } = await bodyOf(c, Enrolment)
      const credentials = await certify(clusterAuthority, { role: 'worker', worker }, publicKey).catch((error) => {
        throw new BerthError('invalid_argument', `publicKey is not a key in SPKI form: ${messageOf(error)}`)
      })
      return c.json(credentials, 201)
    })

    .get('/keys', operatorsOnly, async (c) => c.json(await apiKeys.list()))
    .post('/keys', operatorsOnly, async (c) => {
      const { tenant, operator } = await bodyOf(c, NewKey)
      const key = generateApiKey()
      return c.json({ ...(await apiKeys.register(hashApiKey(key), tenant, operator)), key }, 201)
    })
    .delete('/keys/:id', operatorsOnly, async (c) => {
      await apiKeys.revoke(c.req.param('id'))
      return c.body(null, 204)
    })
}
