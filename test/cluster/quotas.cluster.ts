import { afterAll, expect, test } from 'bun:test'
import { HOUR } from '../../src/common/limits.ts'
import { newKey, setQuotas } from '../support/tenants.ts'
import { until } from '../support/until.ts'
import { DirectCluster } from './support/direct.ts'

const cluster = await DirectCluster.start()
const [first, second] = [cluster.via(1), cluster.via(2)]
afterAll(() => cluster.close())

/** Posts to all the paths at once, through each replica in turn. Returns the answers that were not for the quota. */
async function race(paths: string[], body: object) {
  const answers = await Promise.all(paths.map((path, index) => cluster.via(1 + (index % 2)).api('POST', path, body)))
  return answers.filter(({ body }) => body.reason !== 'quota_exceeded')
}

test('creates, resumes and snapshots that race at two replicas never pass a quota', async () => {
  const paused: string[] = []
  await setQuotas(first, 'default', { runningSandboxes: 1, snapshots: 1 })
  while (paused.length < 4) {
    const made = await race(Array(24).fill('/sandboxes'), { templateID: 'base', timeout: 3600 })
    expect(made).toMatchObject([{ status: 201 }])
    paused.push(`/sandboxes/${made[0]?.body.sandboxID}`)
    await first.api('POST', `${paused.at(-1)}/pause`)
  }
  const onEach = (call: string) => paused.map((path) => `${path}/${call}`)
  for (const _ of paused) {
    const [resumed, kept] = [await race(onEach('connect'), { timeout: 3600 }), await race(onEach('snapshots'), {})]
    expect([resumed, kept]).toMatchObject([[{ status: 201 }], [{ status: 201 }]])
    await first.api('POST', `/sandboxes/${resumed[0]?.body.sandboxID}/pause`)
    await first.api('DELETE', `/templates/${kept[0]?.body.snapshotID}`)
  }
})

test('a request rate that is set at one replica holds at the other', async () => {
  const { key } = await newKey(first, 'hasty')
  await setQuotas(first, 'hasty', { requestsPerSecond: 1 })
  const list = () => second.api('GET', '/sandboxes', undefined, key)
  const refusal = await until(async () => (await Promise.all([list(), list()])).find(({ status }) => status !== 200))
  expect([refusal.body.reason, refusal.headers.get('retry-after')]).toEqual(['rate_limited', '1'])
})

test('a tenant with a rate is served from a cached route while its keys and quotas are out of reach', async () => {
  const { key } = await newKey(first, 'steady')
  await setQuotas(first, 'steady', { requestsPerSecond: 1000 })
  const sandbox = await first.create({ apiKey: key, timeoutMs: HOUR })
  expect(await sandbox.files.exists('/etc')).toBe(true)
  await cluster.sql('ALTER TABLE tenants RENAME TO hidden')
  const served = await sandbox.files.exists('/etc').finally(() => cluster.sql('ALTER TABLE hidden RENAME TO tenants'))
  expect(served).toBe(true)
  await sandbox.kill()
})

test('replicas and workers serve their metrics at their status ports', async () => {
  const scrape = async (port: number) => (await fetch(`http://127.0.0.1:${port}/metrics`)).text()
  expect(await scrape(7402)).toContain('berth_workers{state="ready"} 2\n')
  expect(await scrape(7301)).toContain('berth_lease_renewal_seconds_count{outcome="ok"}')
})
