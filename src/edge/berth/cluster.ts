import { BerthError } from '../../common/errors.ts'
import { stateOf } from '../../control/fleet-gauges.ts'
import type { ApiContext } from '../api.ts'
import type { EdgeParts } from '../edge.ts'
import { type Handlers, timeView } from './serve.ts'
import type * as shapes from './shapes.ts'

export function clusterHandlers({ control, keyring, meter, isReady }: EdgeParts) {
  const { fleet, caretaker } = control
  const workerIn = (c: ApiContext) => fleet.get(c.req.param('id') ?? '')

  const workers = async (): Promise<shapes.Worker[]> =>
    (await fleet.list()).map((worker) => ({
      id: worker.id,
      runtime: worker.offer.runtimes[0],
      substrate: worker.placement.substrate,
      address: worker.address,
      state: stateOf(fleet, worker),
      boot: worker.placement.boot,
      sandboxes: worker.sandboxes,
      slots: worker.slots,
      leaseEndsAt: timeView(worker.leaseEnds),
    }))

  async function drain(c: ApiContext, draining: boolean) {
    const { id } = await workerIn(c)
    await (draining ? caretaker.evacuate(id) : fleet.setDraining(id, false))
    const worker = (await workers()).find((worker) => worker.id === id)
    if (!worker) throw new BerthError('not_found', `worker ${id} has left`)
    return worker
  }

  return {
    'GET /health': async () => {
      if (!(await isReady())) throw new BerthError('unavailable', 'no worker can take a sandbox')
      return { status: 'ready' as const }
    },
    'GET /workers': workers,
    'POST /workers/{id}/drain': (c) => drain(c, true),
    'DELETE /workers/{id}/drain': (c) => drain(c, false),
    'GET /signing-keys': () => keyring.status(),
    'POST /signing-keys/rotate': async () => {
      await keyring.rotate()
      return keyring.status()
    },
    'GET /metrics': () => meter.text(),
    'GET /workers/{id}/metrics': async (c) => {
      const worker = await workerIn(c)
      if (!fleet.isLive(worker)) throw new BerthError('unavailable', `worker ${worker.id} is unreachable`)
      return (await fleet.call(worker)).metrics({})
    },
  } satisfies Partial<Handlers>
}
