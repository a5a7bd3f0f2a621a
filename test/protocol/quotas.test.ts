import { afterAll, afterEach, describe, expect, test } from 'bun:test'
import { CompiledQuery } from 'kysely'
import { HOUR, SECOND } from '../../src/common/limits.ts'
import { usageQuery } from '../../src/control/quotas.ts'
import { RequestRates } from '../../src/control/request-rates.ts'
import { openDatabase } from '../../src/control/store/database.ts'
import { envelope, failure, RawClient, STREAM_TYPE } from '../support/envd.ts'
import { ManualClock } from '../support/manual-clock.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { Server } from '../support/server.ts'
import { newKey, setQuotas, upgradeRequest } from '../support/tenants.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '2', '--slots', '2')
const { key } = await newKey(server, 'acme')
const api = (method: string, path: string, body?: object) => server.api(method, path, body, key)
const create = () => api('POST', '/sandboxes', { templateID: 'base', timeout: 3600 })
const limit = (quotas: object) => setQuotas(server, 'acme', quotas)
const UNLIMITED = { runningSandboxes: null, sandboxes: null, snapshots: null, requestsPerSecond: null }

const lifecycle = { onTimeout: 'pause', autoResume: true } as const
const sleeper = await server.create({ apiKey: key, timeoutMs: HOUR, lifecycle })
const path = `/sandboxes/${sleeper.sandboxId}`
await sleeper.pause()

afterEach(async () => {
  await limit(UNLIMITED)
  for (const { sandboxID } of (await api('GET', '/v2/sandboxes')).body)
    if (sandboxID !== sleeper.sandboxId) await api('DELETE', `/sandboxes/${sandboxID}`)
})
afterAll(() => sleeper.kill().finally(() => server.close()))

/** Tries every way into the sleeper, each of which needs it running. Gives each answer's status and Retry-After. */
async function waysIn(): Promise<Record<string, string>> {
  const raw = new RawClient(server, sleeper)
  const brief = (status: unknown, retryAfter: unknown) => `${status} ${retryAfter ?? 'never'}`
  const rest = ({ status, headers }: Pick<Response, 'status' | 'headers'>) => brief(status, headers.get('retry-after'))
  const direct = ({ status, headers }: Awaited<ReturnType<RawClient['send']>>) => brief(status, headers['retry-after'])
  const upgrade = async (...request: Parameters<typeof upgradeRequest>) => {
    const answer = await RawConnection.exchange(server.url, upgradeRequest(...request))
    return brief(answer.split(' ')[1], /^retry-after: (\d+)/im.exec(answer)?.[1])
  }
  const start = envelope({ process: { cmd: 'true' } })
  return {
    connect: rest(await api('POST', `${path}/connect`, { timeout: 3600 })),
    timeout: rest(await api('POST', `${path}/timeout`, { timeout: 3600 })),
    fork: rest(await api('POST', `${path}/fork`, { count: 2 })),
    health: direct(await raw.send('GET', '/health')),
    download: direct(await raw.send('GET', '/files?path=note')),
    upload: direct(await raw.send('POST', '/files?path=note', {}, 'text')),
    signedUrl: rest(await fetch(await sleeper.downloadUrl('note'))),
    call: direct(await raw.call('filesystem.Filesystem/Stat', { path: '/' })),
    stream: direct(await raw.send('POST', '/process.Process/Start', STREAM_TYPE, start)),
    port: direct(await raw.send('GET', '/', { 'e2b-sandbox-port': '8000' })),
    portUpgrade: await upgrade('/', { 'e2b-sandbox-id': sleeper.sandboxId, 'e2b-sandbox-port': '8000' }),
    tunnel: await upgrade(`/berth/v1${path}/ports/8000/tunnel`, { 'x-api-key': key }),
  }
}

const otherThan = (expected: string, answers: Record<string, string>) =>
  Object.entries(answers).filter(([, answer]) => answer !== expected)

describe('quotas', () => {
  test('a tenant has none until an operator sets them, and can read its own', async () => {
    const usage = { runningSandboxes: 0, sandboxes: 1, snapshots: 0 }
    expect((await api('GET', '/berth/v1/tenant')).body).toEqual({ id: 'acme', quotas: UNLIMITED, usage })
    await limit({ sandboxes: 5 })
    const quotas = { ...UNLIMITED, sandboxes: 5, snapshots: 0 }
    expect((await limit({ snapshots: 0 })).body).toEqual({ id: 'acme', quotas, usage })
    expect((await server.api('GET', '/berth/v1/tenants')).body).toEqual([
      { id: 'acme', quotas },
      { id: 'default', quotas: UNLIMITED },
    ])
  })

  test('a bad quota, or one for a tenant that does not exist, is refused', async () => {
    for (const bad of [
      { sandboxes: -1 },
      { sandboxes: 1.5 },
      { snapshots: 2 ** 31 },
      { requestsPerSecond: 0 },
      { cpus: 1 },
    ])
      expect((await limit(bad)).body).toMatchObject({
        code: 400,
        message: expect.stringContaining(`${Object.keys(bad)}`),
      })
    expect((await setQuotas(server, 'nobody', { sandboxes: 1 })).status).toBe(404)
  })

  test('of many creates at once, only as many succeed as the quota has room for', async () => {
    await limit({ runningSandboxes: 2 })
    const answers = await Promise.all(Array.from({ length: 12 }, create))
    expect(answers.map(({ status }) => status).sort()).toEqual([201, 201, ...Array(10).fill(429)])
    const message = 'tenant acme has reached its quota of running sandboxes, 2; pause or kill one'
    expect((await create()).body).toEqual({ code: 429, reason: 'quota_exceeded', message })
    await (await server.create()).kill()
  })

  test('nothing resumes, wakes or forks a sandbox past the quota of running ones', async () => {
    await limit({ runningSandboxes: 0 })
    // A stream's errors come in the stream, where clients read them.
    expect(otherThan('429 never', await waysIn())).toEqual([['stream', '200 never']])
    expect(`${await failure(sleeper.commands.run('true'))}`).toMatch(/^RateLimitError: .*quota of running sandboxes/)
  })

  test('a paused sandbox counts among those kept, a killed one does not, and a repeated create counts once', async () => {
    await limit({ sandboxes: 2 })
    const once = () => server.create({ apiKey: key, headers: { 'idempotency-key': 'once' } })
    const [first, again] = await Promise.all([once(), once()])
    expect(again.sandboxId).toBe(first.sandboxId)
    expect((await create()).body.message).toContain('quota of sandboxes, 2')
    await first.kill()
    const forks = (await api('POST', `${path}/fork`, { count: 2 })).body
    expect(forks.map((fork: { error?: { reason: string } }) => fork.error?.reason).sort()).toEqual([
      'quota_exceeded',
      undefined,
    ])
  })

  test('a sandbox moves, and is drained, even when its tenant is over its quota', async () => {
    const { sandboxID } = (await create()).body
    await limit({ runningSandboxes: 0, sandboxes: 0, snapshots: 0 })
    const { worker } = (await api('POST', `/berth/v1/sandboxes/${sandboxID}/move`)).body
    for (const method of ['POST', 'DELETE']) await server.api(method, `/berth/v1/workers/${worker}/drain`)
    const { body } = await api('GET', `/berth/v1/sandboxes/${sandboxID}/execution`)
    expect(body).toMatchObject({ generation: 3, state: 'running' })
  })

  test('of many snapshots at once, only as many are kept as the quota allows, until one is deleted', async () => {
    await limit({ snapshots: 1 })
    const take = () => api('POST', `${path}/snapshots`)
    const answers = await Promise.all([take(), take(), take()])
    expect(answers.map(({ status }) => status).sort()).toEqual([201, 429, 429])
    await api('DELETE', `/templates/${answers.find(({ status }) => status === 201)?.body.snapshotID}`)
    expect((await take()).status).toBe(201)
  })

  test("counting reads only the tenant's own rows", async () => {
    const db = await openDatabase(':memory:')
    for (const what of ['runningSandboxes', 'sandboxes', 'snapshots'] as const) {
      const { sql, parameters } = usageQuery(db, 'acme', what).compile()
      const { rows } = await db.executeQuery(CompiledQuery.raw(`EXPLAIN QUERY PLAN ${sql}`, [...parameters]))
      expect(rows).toMatchObject([{ detail: expect.stringMatching(/^SEARCH .* INDEX \w+ \(tenant=\?/) }])
    }
    await db.destroy()
  })
})

test('a full cluster answers 503 with Retry-After on every path', async () => {
  const [{ body }] = await Promise.all([create(), create(), create(), create()])
  for (const { status, headers } of [await create(), await api('POST', `/berth/v1/sandboxes/${body.sandboxID}/move`)])
    expect([status, headers.get('retry-after')]).toEqual([503, '1'])
  expect(otherThan('503 1', await waysIn())).toEqual([])
})

describe('a request rate', () => {
  test('allows a burst of one second, then a steady flow, and saves up no more than that second', () => {
    const clock = new ManualClock()
    const rates = new RequestRates(clock)
    const passesOf = (tries: number) =>
      Array.from({ length: tries }).filter(() => {
        rates.set('acme', 10)
        try {
          rates.take('acme')
          return true
        } catch {
          return false
        }
      }).length
    const after = (ms: number) => {
      clock.advance(ms)
      return passesOf(50)
    }
    expect([0, 99, 101, SECOND, HOUR].map(after)).toEqual([10, 0, 2, 10, 10])
  })

  test('holds REST calls and calls to sandboxes to 429 with Retry-After, and spares everyone else', async () => {
    const raw = new RawClient(server, sleeper)
    const stat = (headers = {}) => raw.call('filesystem.Filesystem/Stat', { path: '/' }, headers)
    // Its route is cached from here on, and the new rate must apply all the same.
    expect((await stat()).status).toBe(200)
    await limit({ requestsPerSecond: 1 })
    const refused = async <T extends { status?: number }>(send: () => Promise<T>) =>
      until(async () => (await Promise.all([send(), send(), send()])).find(({ status }) => status === 429))
    const [call, rest] = [await refused(stat), await refused(() => api('GET', '/sandboxes'))]
    expect([call.headers['retry-after'], call.body.code]).toEqual(['1', 'resource_exhausted'])
    expect([rest.headers.get('retry-after'), rest.body.reason]).toEqual(['1', 'rate_limited'])

    const run = () => sleeper.commands.run('true').then(() => undefined, String)
    const refusal = await until(async () => (await Promise.all([run(), run()])).find(Boolean))
    expect(refusal).toMatch(/^RateLimitError: .*tenant acme is over its request rate/)

    const [other, operator] = [await newKey(server, 'other'), await newKey(server, 'acme', { scopes: ['operator'] })]
    const spared = () => [
      server.api('GET', '/sandboxes', undefined, other.key),
      server.api('GET', '/berth/v1/tenant', undefined, operator.key),
      stat({ 'x-access-token': 'wrong' }),
      raw.send('GET', '/', { 'e2b-sandbox-port': '8000' }),
    ]
    const statuses = (await Promise.all([...spared(), ...spared()])).map(({ status }) => status)
    expect(statuses).toEqual([200, 200, 401, 502, 200, 200, 401, 502])
    await limit({ requestsPerSecond: null })
    expect((await Promise.all([stat(), stat(), stat()])).map(({ status }) => status)).toEqual([200, 200, 200])
  })
})
