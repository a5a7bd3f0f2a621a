import { afterAll, expect, test } from 'bun:test'
import type { AddressInfo } from 'node:net'
import { startMetrics } from '../../src/cli/metrics.ts'
import { serveStatus } from '../../src/cli/status-server.ts'

const meter = startMetrics()
let health: () => boolean
const status = { isHealthy: () => health(), metrics: meter.text }
const server = await serveStatus('127.0.0.1:0', status)
const address = `127.0.0.1:${(server.address() as AddressInfo).port}`
afterAll(() => void server.close())

const get = (path: string) => fetch(`http://${address}${path}`)
const fail = (): never => {
  throw new Error('the database is down')
}

test.each([
  ['passes', () => true, 200],
  ['does not pass', () => false, 503],
  ['throws', fail, 503],
])('a process whose check %s is live, and its health says so', async (_, check, expected) => {
  health = check
  expect([(await get('/live')).status, (await get('/health')).status]).toEqual([200, expected])
})

test('a gauge that cannot be read is left out of a scrape, and the rest is served', async () => {
  let workers = () => 2
  meter.gauge('workers', async () => [[{ state: 'ready' }, workers()]])
  meter.count('repairs_total', {})
  expect(await (await get('/metrics')).text()).toContain('berth_workers{state="ready"} 2\n')
  workers = fail
  const text = await (await get('/metrics')).text()
  expect(text).toContain('berth_repairs_total 1\n')
  expect(text).not.toContain('berth_workers{')
})

test('an address that is taken is refused by the name of its flag', async () => {
  await expect(serveStatus(address, status)).rejects.toThrow(`--status-listen cannot use ${address}`)
})
