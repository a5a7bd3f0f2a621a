import { afterAll, describe, expect, test } from 'bun:test'
import { Sandbox } from 'e2b'
import { certifyHost, generateAuthority } from '../../src/control/certificates.ts'
import { pathsIn, soleGuest } from '../support/machine-state.ts'
import { PortApp, script } from '../support/port-app.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const TOKEN = 'e2b-traffic-access-token'
const server = await Server.start('--workers', '1')
const PRIVATE = { network: { allowPublicTraffic: false } }
const [open, closed] = await Promise.all([PortApp.create(server), PortApp.create(server, PRIVATE)])
afterAll(() => server.close())

const statusWith = async (app: PortApp, token: string | undefined, port = 8000) => {
  const headers = { host: app.sandbox.getHost(port), ...(token && { [TOKEN]: token }) }
  return (await fetch(app.server.url, { headers })).status
}
const stateOf = async ({ sandbox }: PortApp) => (await sandbox.getInfo()).state

describe('private ports', () => {
  test("need this sandbox's traffic token, and no other credential will do, even on a warm connection", async () => {
    const token = closed.sandbox.trafficAccessToken as string
    const anothers = (await server.create(PRIVATE)).trafficAccessToken
    const access = server.headersFor(closed.sandbox)['x-access-token']
    expect(await statusWith(closed, token)).toBe(200)
    for (const wrong of [undefined, anothers, access, server.key, token.slice(0, -1), `${token}0`])
      expect(await statusWith(closed, wrong)).toBe(403)
    // A stranger does not learn which ports are open.
    expect(await statusWith(closed, undefined, 8999)).toBe(403)
  })

  test('the traffic token opens nothing but ports', async () => {
    const headers = {
      ...server.headersFor(closed.sandbox),
      'x-access-token': String(closed.sandbox.trafficAccessToken),
    }
    expect((await fetch(`${server.url}/files?path=/etc/passwd`, { headers })).status).toBe(401)
  })

  test('an upgrade gets 101 with the token, and a plain refusal without', async () => {
    const upgrade = { connection: 'Upgrade', upgrade: 'websocket', 'sec-websocket-key': 'a2V5' }
    using allowed = new RawConnection(server.url, closed.head('GET /socket', upgrade))
    expect(await allowed.head()).toStartWith('HTTP/1.1 101 ')
    const refusal = await RawConnection.exchange(server.url, closed.head('GET /socket', { ...upgrade, [TOKEN]: '' }))
    expect(refusal).toMatch(/^HTTP\/1.1 403 .*"code":403/s)
  })

  test("a revoked key's token is refused, and the tenant's other keys' tokens are not", async () => {
    const { tenant } = (await server.api('GET', '/berth/v1/keys')).body[0]
    const { id, key } = (await server.api('POST', '/berth/v1/keys', { tenant })).body
    const { trafficAccessToken } = await Sandbox.connect(closed.sandbox.sandboxId, { ...server.client, apiKey: key })
    expect(await statusWith(closed, trafficAccessToken)).toBe(200)
    await server.api('DELETE', `/berth/v1/keys/${id}`)
    // Another port, as the first one's authorization is cached for a while.
    expect(await statusWith(closed, trafficAccessToken, 8001)).toBe(403)
    expect(await statusWith(closed, closed.sandbox.trafficAccessToken, 8001)).toBe(200)
  })

  test("a fork's ports are private too, and its parent's token does not open them", async () => {
    const [child] = await closed.sandbox.fork()
    if (!(child instanceof Sandbox)) throw child
    const fork = new PortApp(server, child)
    expect(await statusWith(fork, closed.sandbox.trafficAccessToken)).toBe(403)
    expect(await statusWith(fork, child.trafficAccessToken)).toBe(200)
  })
})

test('visitors to a public port share its connections, whatever tokens they make up', async () => {
  const connections = new Set<number>()
  for (let visit = 0; visit < 10; visit++)
    connections.add((await open.seen('/', { headers: { [TOKEN]: `made up ${visit}` } })).connection)
  expect(connections.size).toBeLessThan(10)
})

describe('what reaches the guest', () => {
  test("none of Berth's credentials do, by request or upgrade; an application's own do", async () => {
    const berths = {
      'E2b-Sandbox-Id': closed.sandbox.sandboxId,
      'E2b-Sandbox-Port': '8000',
      'X-API-Key': server.key,
      'X-Access-Token': String(server.headersFor(closed.sandbox)['x-access-token']),
    }
    for (const more of [{}, { connection: 'Upgrade', upgrade: 'websocket' }]) {
      using client = new RawConnection(server.url, closed.head('GET /', { ...berths, ...more }))
      expect((await client.through('}')).match(/"[\w-]+: /g)?.map((name) => name.slice(1, -2))).toEqual(
        'upgrade' in more ? ['host', 'Connection', 'Upgrade'] : ['host', 'Connection'],
      )
    }
    const own = { 'x-api-key': 'mine', 'x-access-token': 'mine', authorization: 'Bearer mine' }
    expect((await closed.seen('/', { headers: own })).headers.filter((line) => line.endsWith('mine'))).toHaveLength(3)
  })

  test('maskRequestHost replaces the Host, and httpsPorts reaches a server that speaks TLS', async () => {
    const sandbox = await server.create({
      network: { maskRequestHost: `localhost:$\{PORT}`, httpsPorts: [8443, 8999] },
    })
    const { cert, key } = await certifyHost(await generateAuthority(), 'self-signed')
    await sandbox.files.write('tls.pem', `${cert}\n${key}`)
    const app = await PortApp.start(server, sandbox)
    for (const port of [8000, 8443, 8443])
      expect((await app.seen('/', { port })).headers.join('\n')).toMatch(new RegExp(`^host: localhost:${port}$`, 'im'))
    const steps = script(['send', 'HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n'], ['echo', null])
    const upgrade = { ...app.headers(8443), ...steps, connection: 'Upgrade', upgrade: 'echo' }
    using client = new RawConnection(server.url, `${app.head('GET /', upgrade)}echoed`)
    expect(await client.through('echoed')).toStartWith('HTTP/1.1 101 ')
    expect(await (await app.fetch('/', { port: 8999 })).json()).toMatchObject({ reason: 'port_closed' })
  })
})

describe('a paused sandbox', () => {
  test('is not woken by a request unless its owner asked for that', async () => {
    await open.seen('/')
    await open.sandbox.pause()
    for (const method of ['GET', 'POST'])
      expect(await (await open.fetch('/', { method })).json()).toMatchObject({ code: 502, reason: 'sandbox_gone' })
    expect(await stateOf(open)).toBe('paused')
    await open.sandbox.connect()
    expect(await open.seen('/', { method: 'POST' })).toMatchObject({ line: 'POST / HTTP/1.1' })
  })

  test('is woken by one if so, but not by a stranger to its private port', async () => {
    const app = await PortApp.create(server, { ...PRIVATE, lifecycle: { onTimeout: 'pause', autoResume: true } })
    await app.seen('/')
    await app.sandbox.pause()
    expect([await statusWith(app, undefined), await stateOf(app)]).toEqual([403, 'paused'])
    expect(await app.seen('/', { method: 'POST', body: 'wake up' })).toMatchObject({ line: 'POST / HTTP/1.1' })
    expect(await stateOf(app)).toBe('running')
  })

  test('is woken by a request that comes in mid-pause, although an idle connection from before is at hand', async () => {
    const app = await PortApp.create(server, { lifecycle: { onTimeout: 'pause', autoResume: true } })
    const guest = await soleGuest(server, app.sandbox)
    await app.seen('/')
    // Stopped, the runtime cannot finish its checkpoint.
    process.kill(guest.guest.processes.runtime.pid, 'SIGSTOP')
    const paused = app.sandbox.pause()
    await until(() => pathsIn(server, `workers/*/executions/${app.sandbox.sandboxId}.*/save-*`).length)
    const posted = app.seen('/', { method: 'POST', body: 'wake up' })
    await server.healthy()
    process.kill(guest.guest.processes.runtime.pid, 'SIGCONT')
    await paused
    expect(await posted).toMatchObject({ line: 'POST / HTTP/1.1' })
  })
})

test('--private-ports closes the ports of every sandbox, old or new, whatever it asked for', async () => {
  await server.stop()
  server.flags.push('--private-ports')
  await server.start()
  expect(await statusWith(open, undefined)).toBe(403)
  const { trafficAccessToken } = await Sandbox.connect(open.sandbox.sandboxId, server.client)
  expect(await statusWith(open, trafficAccessToken)).toBe(200)
  const fresh = new PortApp(server, await server.create({ network: { allowPublicTraffic: true } }))
  expect([await statusWith(fresh, undefined), await statusWith(fresh, fresh.sandbox.trafficAccessToken)]).toEqual([
    403, 502,
  ])
})
