import { Hono } from 'hono'
import { BerthError } from '../common/errors.ts'
import { METRICS_TYPE, type Meter } from '../common/meter.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import type { ApiEnv } from './api.ts'
import { needs } from './permissions.ts'

const scrapers = needs('metrics', 'operator')
const asMetrics = (text: string) => new Response(text, { headers: { 'content-type': METRICS_TYPE } })

/** This process's metrics, and those of a worker that has no port of its own. */
export const metricsApi = ({ fleet }: ControlPlane, meter: Meter) =>
  new Hono<ApiEnv>()
    .get('/metrics', scrapers, async () => asMetrics(await meter.text()))
    .get('/workers/:id/metrics', scrapers, async (c) => {
      const worker = await fleet.get(c.req.param('id') ?? '')
      if (!fleet.isLive(worker)) throw new BerthError('unavailable', `worker ${worker.id} is unreachable`)
      return asMetrics(await (await fleet.call(worker)).metrics({}))
    })
