import { afterAll, describe, expect, test } from 'bun:test'
import { Secret } from 'e2b'
import { HOUR } from '../../src/common/limits.ts'
import { instruments } from '../../src/common/meter.ts'
import { outputOf, RawClient, sh } from '../support/envd.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { Server } from '../support/server.ts'
import { newKey, upgradeRequest } from '../support/tenants.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--log-level', 'debug')
afterAll(() => server.close())

/** All that a user gives Berth in this file holds this word. */
const PRIVATE = 'confidential'
const { key } = await newKey(server, 'default', { name: PRIVATE })
await Secret.create(PRIVATE, `${PRIVATE}-value`, { ...server.client, apiKey: key })
const headers = { authorization: `${PRIVATE} ${Secret.fill(PRIVATE)}` }
const sandbox = await server.create({
  apiKey: key,
  timeoutMs: HOUR,
  envs: { [PRIVATE]: PRIVATE },
  metadata: { [PRIVATE]: PRIVATE },
  network: { allowPublicTraffic: false, rules: { [`${PRIVATE}.example.com`]: [{ transform: { headers } }] } },
  headers: { 'x-request-id': 'the-create' },
})
const { sandboxId } = sandbox
const raw = new RawClient(server, sandbox)

type Line = { name: string; msg: string; requestId?: string; [field: string]: unknown }

const lines = (): Line[] =>
  server.output
    .split('\n')
    .slice(0, -1)
    .filter((line) => line.startsWith('{'))
    .map((line) => JSON.parse(line))

/** What one process has logged about a request, once it has logged so many lines. */
const story = (requestId: string, name: string, length: number) =>
  until(() => {
    const own = lines().filter((line) => line.requestId === requestId && line.name === name)
    return own.length >= length ? own : undefined
  })

const from: string = (await server.execution(sandbox)).worker
const command = await raw.start(['/bin/sh', '-c', `until [ -e go ]; do sleep 0.05; done; echo $${PRIVATE}`], {
  'x-request-id': 'the-command',
})
const moved = await server.api('POST', `/berth/v1/sandboxes/${sandboxId}/move`)
const to: string = moved.body.worker
await sandbox.files.write('go', PRIVATE)
const printed = `${outputOf(await Array.fromAsync(command.messages))}`

describe('logs', () => {
  test("a command's ID follows it through its refusal and repair, at the edge and on both workers", async () => {
    expect(printed).toBe(`${PRIVATE}\n`)
    const fenced = { verdict: 'RefreshRoute', reason: 'fenced', sandbox: sandboxId, generation: 1 }
    expect(await story('the-command', 'control', 3)).toMatchObject([
      { msg: 'refusal', ...fenced, worker: from },
      { msg: 'repair', from: { worker: from }, to: { worker: to, generation: 2 } },
      { msg: 'request', route: 'sandbox /process.Process/Start', status: 200, tenant: 'default', sandbox: sandboxId },
    ])
    expect(await story('the-command', from, 2)).toMatchObject([{ verdict: 'Accept', generation: 1 }, fenced])
    expect(await story('the-command', to, 1)).toMatchObject([{ verdict: 'Accept', generation: 2 }])
  })

  test('the ID of a create or a move is in the calls that it makes to workers', async () => {
    const calls = async (...which: Parameters<typeof story>) => (await story(...which)).map(({ call }) => call)
    const move = moved.headers.get('x-request-id') as string
    expect(await calls('the-create', from, 2)).toEqual(['launch', 'activate'])
    expect(await calls(move, from, 2)).toEqual(['checkpoint', 'retire'])
    expect(await calls(move, to, 2)).toEqual(['launch', 'activate'])
    expect(await story(move, 'control', 1)).toMatchObject([
      { route: 'POST /berth/v1/sandboxes/:id/move', status: 200, sandbox: sandboxId },
    ])
  })

  test('a request that wakes a sandbox lends its ID to the resume', async () => {
    const sleeper = await server.create({ lifecycle: { onTimeout: 'pause', autoResume: true } })
    const { worker } = await server.execution(sleeper)
    await sleeper.pause()
    await new RawClient(server, sleeper).send('GET', '/health', { 'x-request-id': 'the-waker' })
    expect(await story('the-waker', worker, 3)).toMatchObject([
      { call: 'launch' },
      { call: 'activate' },
      { verdict: 'Accept' },
    ])
  })

  test("a caller's own ID is kept only if it is plain and short", async () => {
    const answered = async (id: string) => (await raw.send('GET', '/health', { 'x-request-id': id })).headers
    const longest = 'A-z_0.9'.padEnd(64, 'x')
    expect(await answered(longest)).toMatchObject({ 'x-request-id': longest })
    expect(await story(longest, to, 1)).toMatchObject([{ verdict: 'Accept' }])
    for (const id of ['', `${longest}x`, `${PRIVATE} two`, `${PRIVATE}","level":50`, `${PRIVATE}é`])
      expect((await answered(id))['x-request-id']).toMatch(/^[0-9a-f-]{36}$/)
  })

  test("Berth's refusals carry the ID on every path, and are logged with their reason", async () => {
    const port = await raw.send('GET', '/', { 'e2b-sandbox-port': '8000' })
    const tunnel = upgradeRequest(`/berth/v1/sandboxes/${sandboxId}/ports/8000/tunnel`, { 'x-api-key': key })
    const ids = [
      (await server.api('GET', '/sandboxes', undefined, PRIVATE)).headers.get('x-request-id'),
      port.headers['x-request-id'],
      /^x-request-id: (\S+)/im.exec(await RawConnection.exchange(server.url, tunnel))?.[1],
    ]
    expect((await Promise.all(ids.map((id) => story(String(id), 'control', 1)))).flat()).toMatchObject([
      { route: 'GET /sandboxes', status: 401, reason: 'unauthenticated' },
      { route: 'port', status: 403, reason: 'permission_denied' },
      { route: 'tunnel', status: 502, reason: 'port_closed' },
    ])
  })

  test('no line holds a key, token, signature, capability, secret or anything that a user wrote', async () => {
    const urls = [await sandbox.uploadUrl(PRIVATE), await sandbox.downloadUrl(PRIVATE)] as const
    await fetch(urls[0], { method: 'POST', body: PRIVATE })
    expect(await (await fetch(urls[1])).text()).toBe(PRIVATE)
    expect(await sh(sandbox, `cat ${PRIVATE}`, { envs: { MORE: PRIVATE } })).toBe(PRIVATE)
    await sandbox.createSnapshot({ name: PRIVATE })
    const port = { 'e2b-sandbox-port': '8000', 'e2b-traffic-access-token': sandbox.trafficAccessToken }
    const forged = `${PRIVATE}\n{"level":50,"msg":"forged"}`
    await Promise.all([
      raw.send('GET', `/${PRIVATE}?${PRIVATE}`, { ...port, cookie: PRIVATE }),
      raw.send('GET', `/${PRIVATE}`),
      raw.send('GET', '/health', { 'e2b-sandbox-id': PRIVATE }),
      raw.call('filesystem.Filesystem/Stat', { path: forged }),
      raw.call('process.Process/List', forged),
      ...['', 'secrets/', 'sandboxes/', 'templates/aliases/', 'berth/v1/keys/', 'volumes/'].flatMap((start) =>
        ['GET', 'DELETE'].map((method) => server.api(method, `/${start}${encodeURIComponent(forged)}`)),
      ),
      server.api('POST', '/sandboxes', { templateID: forged }),
    ])
    await raw.send('GET', '/health', { 'x-request-id': 'the-last' })
    await Promise.all([story('the-last', 'control', 1), story('the-last', to, 1)])

    const tokens = [server.headersFor(sandbox)['x-access-token'], sandbox.trafficAccessToken]
    const secrets = [
      ...[PRIVATE, 'berthcap1', 'PRIVATE KEY', key.slice(4), server.key.slice(4)],
      ...tokens.map((token) => String(token).slice(-64)),
      ...urls.flatMap((url) => new URL(url).searchParams.getAll('signature')),
      'v1_',
    ]
    expect(secrets.filter((secret) => server.output.includes(secret))).toEqual([])
  })
})

describe('metrics', () => {
  async function scrape(path: string): Promise<Record<string, number>> {
    const response = await fetch(`${server.url}/berth/v1/${path}`, { headers: { 'x-api-key': server.key } })
    expect(response.headers.get('content-type')).toStartWith('text/plain; version=0.0.4')
    const samples = (await response.text()).matchAll(/^([^#\n].*) (\S+)$/gm)
    return Object.fromEntries([...samples].map(([, series, value]) => [series, Number(value)]))
  }

  test('the control process counts requests, refusals, repairs and workers', async () => {
    const samples = await scrape('metrics')
    expect(samples).toMatchObject({
      'berth_requests_total{route="POST /berth/v1/sandboxes/:id/move",status="200"}': 1,
      'berth_request_seconds_count{route="POST /berth/v1/sandboxes/:id/move"}': 1,
      'berth_refusals_total{verdict="RefreshRoute",reason="fenced"}': 1,
      berth_repairs_total: 1,
      berth_repair_seconds_count: 1,
      'berth_workers{state="ready"}': 2,
      'berth_workers{state="unreachable"}': 0,
    })
  })

  test('a worker counts its verdicts, calls and renewals', async () => {
    const samples = await scrape(`workers/${from}/metrics`)
    expect(samples['berth_verdicts_total{verdict="RefreshRoute",reason="fenced"}']).toBe(1)
    for (const series of [
      'berth_verdicts_total{verdict="Accept",reason="none"}',
      'berth_worker_call_seconds_sum{call="checkpoint",outcome="ok"}',
      'berth_lease_renewal_seconds_count{outcome="ok"}',
      'berth_lease_remaining_seconds',
      'process_resident_memory_bytes',
    ])
      expect([series, Number(samples[series]) > 0]).toEqual([series, true])
  })

  test('no series names a sandbox, a tenant or anything that a user wrote', async () => {
    await server.api('GET', `/${PRIVATE}`)
    const scrapes = await Promise.all(['metrics', 'workers/w1/metrics', 'workers/w2/metrics'].map(scrape))
    expect(scrapes.flatMap(Object.keys).join()).not.toMatch(new RegExp(`${sandboxId}|${PRIVATE}|"default"`))
  })

  test('every metric is in the manual', async () => {
    const manual = await Bun.file(`${import.meta.dir}/../../docs/monitoring.md`).text()
    const names = Object.values(instruments).flatMap(Object.keys)
    expect(names.filter((name) => !manual.includes(`berth_${name}`))).toEqual([])
  })
})
