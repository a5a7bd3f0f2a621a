import { once } from 'node:events'
import { createServer, type Server } from 'node:http'
import { getRequestListener } from '@hono/node-server'
import { Hono } from 'hono'
import { BerthError, messageOf } from '../common/errors.ts'
import { unbracketed } from '../common/host-names.ts'
import { METRICS_TYPE } from '../common/meter.ts'

interface Status {
  /** A failure counts as unhealthy. */
  isHealthy(): boolean | Promise<boolean>
  /** In Prometheus's text format. */
  metrics(): Promise<string>
}

/** Serves probes and scrapes at HOST:PORT, with no key. */
export async function serveStatus(address: string, { isHealthy, metrics }: Status): Promise<Server> {
  const routes = new Hono()
    .get('/live', (c) => c.text('live\n'))
    .get('/health', async (c) => {
      const isWell = await Promise.try(isHealthy).catch(() => false)
      return isWell ? c.text('healthy\n') : c.text('unhealthy\n', 503)
    })
    .get('/metrics', async (c) => c.body(await metrics(), 200, { 'content-type': METRICS_TYPE }))
  const server = createServer(getRequestListener(routes.fetch, { overrideGlobalObjects: false }))
  const { hostname, port } = new URL(`tcp://${address}`)
  await once(server.listen(Number(port), unbracketed(hostname)), 'listening').catch((error) => {
    throw new BerthError('unavailable', `--status-listen cannot use ${address}: ${messageOf(error)}`)
  })
  return server
}
