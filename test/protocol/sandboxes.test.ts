import { afterAll, expect, test } from 'bun:test'
import { Sandbox, type SandboxListOpts, Template } from 'e2b'
import { MINUTE } from '../../src/common/limits.ts'
import { RawClient, sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())

const AWKWARD = { 'a&b=c': '100% é+ü?,#', empty: '' }
const first = await server.create({ timeoutMs: 30 * MINUTE, metadata: { group: 'listed', ...AWKWARD } })
const second = await server.create({ timeoutMs: 30 * MINUTE, metadata: { group: 'listed' } })
const third = await server.create({ timeoutMs: 30 * MINUTE, metadata: { group: 'listed' } })
await third.pause()
const [one, two, three] = [first.sandboxId, second.sandboxId, third.sandboxId]

async function pages(options: SandboxListOpts): Promise<string[][]> {
  const found = []
  for (const list = Sandbox.list({ ...server.client, ...options }); list.hasNext; )
    found.push((await list.nextItems()).map(({ sandboxId }) => sandboxId))
  return found
}

test('info states what the sandbox was made with', async () => {
  expect(await first.getInfo()).toMatchObject({
    ...{ sandboxId: expect.stringMatching(/^[a-z0-9]{24}$/), templateId: 'base', name: 'base', state: 'running' },
    ...{ metadata: { group: 'listed', ...AWKWARD }, allowInternetAccess: true },
  })
})

test("info and lists hold the null fields that Python's client insists on", async () => {
  const views = [
    (await server.api('GET', `/sandboxes/${one}`)).body,
    (await server.api('GET', '/v2/sandboxes')).body[0],
  ]
  for (const view of views) expect(view).toMatchObject({ pausedRetentionSeconds: null, expiresAt: null })
})

test('a list comes in pages, newest first, with each sandbox once', async () => {
  expect(await pages({ limit: 2, query: { metadata: { group: 'listed' } } })).toEqual([[three, two], [one]])
  expect(await pages({ limit: 3, query: { metadata: { group: 'listed' } } })).toEqual([[three, two, one]])
})

test('a list can be filtered by metadata, state, start and template, and turned round', async () => {
  expect(await pages({ query: { metadata: AWKWARD } })).toEqual([[one]])
  expect(await pages({ query: { metadata: { ...AWKWARD, group: 'other' } } })).toEqual([[]])
  expect(await pages({ query: { state: ['paused'] } })).toEqual([[three]])
  const ids = async (path: string) =>
    (await server.api('GET', path)).body.map(({ sandboxID }: { sandboxID: string }) => sandboxID)
  const since = (await second.getInfo()).startedAt.toISOString()
  expect(await ids(`/v2/sandboxes?startedAfter=${since}&order=asc&template=base`)).toEqual([two, three])
  expect(await ids('/v2/sandboxes?template=other')).toEqual([])
  expect(await ids('/sandboxes')).toEqual([two, one])
})

test('connect puts the end off but never brings it forward, which setting the timeout does', async () => {
  const end = async () => (await second.getInfo()).endAt.getTime()
  const original = await end()
  expect(await sh(await Sandbox.connect(two, server.client), 'echo reached')).toBe('reached')
  expect(await end()).toBe(original)
  await Sandbox.connect(two, { ...server.client, timeoutMs: 60 * MINUTE })
  expect(await end()).toBeGreaterThan(original + 29 * MINUTE)
  await second.setTimeout(15 * MINUTE)
  expect(await end()).toBeLessThan(original)
})

test('metrics tell what a sandbox uses, within the times asked for', async () => {
  const sample = await until(async () => (await first.getMetrics()).at(-1))
  expect(sample.memUsed).toBeWithin(1, sample.memTotal)
  expect(sample.cpuCount).toBe((await first.getInfo()).cpuCount)
  expect(await first.getMetrics({ start: new Date(1000), end: new Date(2000) })).toEqual([])
})

test('a template is found by its alias', async () => {
  expect([await Template.exists('base', server.client), await Template.exists('no', server.client)]).toEqual([
    true,
    false,
  ])
  expect((await server.api('POST', '/sandboxes', { templateID: 'no' })).body).toMatchObject({ code: 404 })
})

test('creates with one idempotency key make one sandbox, even at once', async () => {
  const create = async (key: string) => {
    const headers = { 'x-api-key': server.key, 'idempotency-key': key }
    const response = await fetch(`${server.url}/sandboxes`, { method: 'POST', headers, body: '{"templateID":"base"}' })
    expect(response.status).toBe(201)
    return ((await response.json()) as { sandboxID: string }).sandboxID
  }
  const ids = await Promise.all(['same', 'same', 'same', 'other'].map(create))
  expect(ids.map((id) => id === ids[0])).toEqual([true, true, true, false])
  expect(await create('same')).toBe(ids[0] as string)
})

test.each([
  ['killed', (sandbox: Sandbox) => sandbox.kill()],
  ['timed out', (sandbox: Sandbox) => sandbox.setTimeout(1000)],
])('a sandbox that was %s is gone in the ways that clients look for', async (_, end) => {
  const sandbox = await server.create()
  await sandbox.files.list('/')
  await end(sandbox)
  await until(async () => !(await sandbox.isRunning()))
  expect((await new RawClient(server, sandbox).send('GET', '/files?path=/etc/issue')).body).toMatchObject({
    code: 502,
    message: expect.stringContaining('was not found'),
  })
  expect((await server.api('GET', `/sandboxes/${sandbox.sandboxId}`)).status).toBe(404)
  expect(await sandbox.kill()).toBe(false)
  expect((await pages({})).flat()).not.toContain(sandbox.sandboxId)
})

test.each([
  [{ volumeMounts: [{ name: 'v', path: '/v' }] }, 501, 'volumes'],
  [{ network: { dnsServers: ['192.0.2.1'] } }, 400, 'dnsServers'],
  [{ iam: { tokens: {} } }, 501, 'IAM'],
  [{ cpuCount: 9 }, 400, '--max-cpus'],
  [{ pausedRetentionSeconds: 3600 }, 501, 'retention'],
  [{ gpu: true }, 400, 'gpu'],
  [{ timeout: -1 }, 400, 'timeout'],
  [{ envVars: { 'A=B': '' } }, 400, 'envVars'],
  [{ autoPause: true, autoPauseMemory: false, autoResume: { enabled: true } }, 400, 'autoResume'],
])('the option %j is refused by name, never ignored', async (option, code, name) => {
  const { status, body } = await server.api('POST', '/sandboxes', { templateID: 'base', ...option })
  expect([status, body]).toMatchObject([code, { code, message: expect.stringContaining(name) }])
})

test.each([
  ['GET', '/volumes', 'volumes'],
  ['POST', '/volumes', 'volumes'],
  ['GET', '/volumecontent/v/file', 'volumes'],
  ['PATCH', '/templates/any', 'templates'],
  ['GET', '/teams', 'teams'],
  ['GET', '/v2/sandboxes/any/logs', 'logs'],
])('%s %s answers 501 and names the feature', async (method, path, feature) => {
  expect((await server.api(method, path)).body).toMatchObject({ code: 501, message: expect.stringContaining(feature) })
})

test('the agent is reached by host name too, on its own port alone', async () => {
  const raw = new RawClient(server, first)
  const byHost = (port: number) => raw.send('GET', '/health', { host: first.getHost(port), 'e2b-sandbox-id': '' })
  expect((await byHost(49983)).status).toBe(204)
  expect((await byHost(8080)).body).toMatchObject({ code: 502, message: expect.stringContaining('port is not open') })
})
