import { afterAll, describe, expect, test } from 'bun:test'
import { Sandbox } from 'e2b'
import { Hono } from 'hono'
import { HOUR, SECOND } from '../../src/common/limits.ts'
import { type KeyScope, keyScopes } from '../../src/control/api-keys.ts'
import type { ApiEnv } from '../../src/edge/api.ts'
import type { EdgeParts } from '../../src/edge/edge.ts'
import { denyByDefault } from '../../src/edge/permissions.ts'
import { restApi } from '../../src/edge/rest-api.ts'
import { RawClient } from '../support/envd.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { Server } from '../support/server.ts'
import { newKey, upgradeRequest } from '../support/tenants.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())

const CREDENTIAL = 'Bearer written-into-a-rule'
const rules = { 'api.example.com': [{ transform: { headers: { authorization: CREDENTIAL } } }] }
const sandbox = await server.create({ timeoutMs: HOUR, network: { rules, allowPublicTraffic: false } })
const keys = {} as Record<KeyScope, string>
for (const scope of keyScopes) keys[scope] = (await newKey(server, 'default', { scopes: [scope] })).key

/** Every route that the server has, apart from middleware, with `ID` for each parameter. */
const routes = [
  ...new Set(
    restApi({ control: {} } as EdgeParts)
      .routes.filter(({ path }) => path !== '/*')
      .map(({ method, path }) => `${method} ${path.replace(/:\w+(\{.*\})?|\*/g, 'ID')}`),
  ),
].map((route) => route.split(' ') as [method: string, path: string])

const isDashboard = (path: string) => /^\/($|dashboard)/.test(path)

/** Who may call a route, by docs/api.md. */
function allowed(method: string, path: string): readonly KeyScope[] | 'anyone' {
  if (isDashboard(path)) return 'anyone'
  if (/^(\/berth\/v1)?\/health$|^\/volumecontent|^\/berth\/v1\/(uploads|openapi)/.test(path)) return 'anyone'
  if (/^\/berth\/v1\/(archives|build-cache)|^\/templates\/ID\/files/.test(path)) return ['sandboxes']
  if (method === 'ALL' || /^\/berth\/v1\/(tenant|key)$/.test(path)) return keyScopes
  if (/^\/berth\/v1\/(workers\/ID\/)?metrics$/.test(path)) return ['metrics', 'operator']
  if (/^\/berth\/v1\/(?!sandboxes)/.test(path)) return ['operator']
  const scope = path.startsWith('/secrets') ? 'secrets' : 'sandboxes'
  return method === 'GET' ? ['read', scope] : [scope]
}

describe('scopes', () => {
  test('every route lets in the scopes that it is for, and no other', async () => {
    expect(routes.length).toBeGreaterThan(50)
    for (const [method, path] of routes) {
      const statusWith = async (key: string) => {
        const init = { method: method === 'ALL' ? 'POST' : method, headers: { 'x-api-key': key } }
        return (await fetch(server.url + path.replaceAll('ID', 'absent'), init)).status
      }
      const admitted: KeyScope[] = []
      for (const scope of keyScopes) if ((await statusWith(keys[scope])) !== 403) admitted.push(scope)
      const found = (await statusWith('')) === 401 ? admitted : 'anyone'
      expect<unknown>([method, path, found]).toEqual([method, path, allowed(method, path)])
    }
  })

  test('a route that names no scope serves nobody', async () => {
    const api = new Hono<ApiEnv>()
      .use(denyByDefault)
      .get('/forgotten', (c) => c.text('served'))
      .onError((error, c) => c.text(error.message))
    expect(await (await api.request('/forgotten')).text()).toBe('no scope allows this route')
  })

  test('the tunnel needs the scope sandboxes', async () => {
    const answers = keyScopes.map(async (scope) => {
      const path = `/berth/v1/sandboxes/${sandbox.sandboxId}/ports/8000/tunnel`
      const answer = await RawConnection.exchange(server.url, upgradeRequest(path, { 'x-api-key': keys[scope] }))
      return [scope, Number(answer.split(' ')[1])]
    })
    // Nothing listens on that port, which only a key that is let in finds out.
    const expected = { read: 403, sandboxes: 502, secrets: 403, metrics: 403, operator: 403 }
    expect(Object.fromEntries(await Promise.all(answers))).toEqual(expected)
  })

  test('a key that only reads finds no token and no credential in any answer', async () => {
    let seen = ''
    for (const [method, path] of routes.filter(([method, path]) => method !== 'ALL' && !isDashboard(path)))
      seen += JSON.stringify(await server.api(method, path.replace('ID', sandbox.sandboxId), undefined, keys.read))
    expect(seen).toContain(`"sandboxID":"${sandbox.sandboxId}"`)
    expect(seen).not.toMatch(/AccessToken|[0-9a-f]{16}-[0-9a-f]{64}/)
    expect(seen).not.toContain(CREDENTIAL)
    const { body } = await server.api('GET', `/sandboxes/${sandbox.sandboxId}`, undefined, keys.sandboxes)
    expect(body.network.rules).toEqual(rules)
  })
})

describe('keys', () => {
  test('a listing shows the name, scopes and expiry, and nothing of the secret', async () => {
    const terms = { name: 'CI "é" <b>', scopes: ['secrets', 'read', 'read'], expiresAt: '2999-01-01T01:00:00+01:00' }
    const { id } = await newKey(server, 'listed', terms)
    expect((await server.api('GET', '/berth/v1/keys?tenant=listed')).body).toEqual([
      {
        ...{ id, tenant: 'listed', name: terms.name, scopes: ['read', 'secrets'] },
        ...{ createdAt: expect.any(String), expiresAt: '2999-01-01T00:00:00.000Z' },
      },
    ])
  })

  test.each([
    [{ scopes: [] }, 'scopes'],
    [{ scopes: ['root'] }, 'scopes'],
    [{ name: 'a\0b' }, 'name'],
    [{ name: 'n'.repeat(129) }, 'name'],
    [{ expiresAt: 'tomorrow' }, 'expiresAt'],
    [{ expiresAt: '2001-01-01T00:00:00Z' }, 'expiresAt has already passed'],
  ])('%j is refused, and the field is named', async (terms, words) => {
    const { status, body } = await server.api('POST', '/berth/v1/keys', { tenant: 'refused', ...terms })
    expect([status, body.message]).toEqual([400, expect.stringContaining(words)])
  })

  test('expiry ends a key, its access and traffic tokens and its signed URLs', async () => {
    // On a loaded machine a short life may end before it is used, so each try allows twice as long.
    let life = SECOND / 2
    const { id, key, connected } = await until(async () => {
      life *= 2
      const made = await newKey(server, 'default', { expiresAt: new Date(Date.now() + life) }).catch(() => undefined)
      const connecting = made && Sandbox.connect(sandbox.sandboxId, { ...server.client, apiKey: made.key })
      const connected = await connecting?.catch(() => undefined)
      return made && connected && { ...made, connected }
    })
    await until(async () => (await server.api('GET', '/sandboxes', undefined, key)).status === 401)

    const raw = new RawClient(server, connected)
    const port = { 'e2b-sandbox-port': '8000', 'e2b-traffic-access-token': connected.trafficAccessToken }
    const answers = [
      (await raw.send('GET', '/health')).body,
      (await raw.send('GET', '/', port)).body,
      await (await fetch(await connected.downloadUrl('/etc/hostname'))).json(),
    ]
    const message = expect.stringContaining('has expired')
    expect(answers).toMatchObject([401, 403, 401].map((code) => ({ code, message })))
    expect(await sandbox.isRunning()).toBe(true)
    const revoke = async () => (await server.api('DELETE', `/berth/v1/keys/${id}`)).status
    expect([await revoke(), await revoke()]).toEqual([204, 404])
  })
})
