import { afterAll, describe, expect, test } from 'bun:test'
import type { Socket } from 'node:net'
import { buffer, text } from 'node:stream/consumers'
import { createServer } from 'node:tls'
import { MiB } from '../../src/common/limits.ts'
import { certifyHost, generateAuthority } from '../../src/control/certificates.ts'
import type { EgressProxy } from '../../src/wire/cluster-calls.ts'
import { ClosedRanges } from '../../src/worker/egress/closed-ranges.ts'
import { Dialer } from '../../src/worker/egress/dialer.ts'
import { A, B, C, HIDDEN, Lab, OPENED, sayAddress } from '../support/egress-lab.ts'
import { MockProxy } from '../support/mock-proxies.ts'
import { seededBytes } from '../support/seeded.ts'

const lab = await Lab.start()
const login = { username: 'me', password: 'p@ss word' }
const [operators, owners] = [new MockProxy('me:p@ss word'), new MockProxy('me:p@ss word')]
const ownAuthority = await generateAuthority('Owner')
const ports = {
  http: await lab.tcp(operators.http),
  socks: await lab.tcp(operators.socks),
  own: await lab.tcp(owners.socks),
  ownTls: await lab.listen(
    createServer({ ...(await certifyHost(ownAuthority, 'c.test')), allowHalfOpen: true }, owners.socks),
  ),
}
const echo = { address: A, port: await lab.tcp((socket) => socket.pipe(socket)) }
await lab.http(sayAddress, 80)
afterAll(() => lab.close())

const urlOf = (scheme: string, port: number, password = login.password) =>
  `${scheme}://me:${encodeURIComponent(password)}@127.0.0.1:${port}`
const overTls = (tls: EgressProxy['tls'], host = 'c.test') => ({ host, port: ports.ownTls, ...login, tls })

function dial(upstream: string | undefined, own?: EgressProxy, target = echo): Promise<Socket> {
  const dialer = new Dialer({
    closed: new ClosedRanges([OPENED], () => []),
    dnsServers: [lab.dnsServer],
    upstreamProxy: upstream ? new URL(upstream) : undefined,
    trustedRoots: [lab.authority.cert],
  })
  return dialer.dial(target, own)
}

describe.each<[string, MockProxy, string | undefined, EgressProxy | undefined]>([
  ["the operator's HTTP proxy", operators, urlOf('http', ports.http), undefined],
  ["the operator's SOCKS5 proxy", operators, urlOf('socks5', ports.socks), undefined],
  ["a sandbox's own proxy", owners, undefined, { host: C, port: ports.own, ...login }],
  ["a sandbox's own proxy over TLS", owners, undefined, overTls({ caCert: ownAuthority.cert })],
  ['both proxies', owners, urlOf('http', ports.http), overTls({ caCert: ownAuthority.cert, serverName: 'c.test' }, C)],
])('through %s', (_, proxy, upstream, own) => {
  test('early bytes, a large transfer and a half-close all arrive in order', async () => {
    proxy.greeting = 'hello'
    const [socket, bytes] = [await dial(upstream, own), seededBytes('proxied', 2 * MiB)]
    proxy.greeting = ''
    expect((await buffer(socket.end(bytes))).equals(Buffer.concat([Buffer.from('hello'), bytes]))).toBe(true)
    expect(proxy.targets.at(-1)).toBe(`${A}:${echo.port}`)
  })

  test('a refusal by the far end fails the dial', async () => {
    await expect(dial(upstream, own, { address: A, port: 1 })).rejects.toThrow('the proxy answered')
  })

  test('an unopened address stays closed', async () => {
    await expect(dial(upstream, own, { ...echo, address: HIDDEN })).rejects.toThrow('not a public address')
    expect(lab.arrivals).not.toContain(HIDDEN)
  })
})

test.each<[string, string | undefined, EgressProxy | undefined, RegExp]>([
  ['a wrong HTTP login', urlOf('http', ports.http, 'wrong'), undefined, /407/],
  ['a wrong SOCKS5 login', urlOf('socks5', ports.socks, 'wrong'), undefined, /refused the login/],
  ['no login', undefined, { host: C, port: ports.own }, /wants a login/],
  ['an untrusted proxy', undefined, overTls({}), /verify|certificate/],
  ['a wrongly named proxy', undefined, overTls({ caCert: ownAuthority.cert }, 'b.test'), /altnames/],
  ['a proxy certified for no address', undefined, overTls({ caCert: ownAuthority.cert }, C), /altnames/],
  ['a proxy at an unopened address', undefined, { host: HIDDEN, port: ports.own, ...login }, /not a public/],
  ['a proxy whose name leads to one', undefined, { host: 'hidden.test', port: ports.own, ...login }, /no address/],
])('with %s the dial fails, and does not go direct', async (_, upstream, own, reason) => {
  lab.arrivals.length = 0
  await expect(dial(upstream, own).then(text)).rejects.toThrow(reason)
  expect(lab.arrivals).not.toContain(A)
})

test("a sandbox's traffic takes the operator's proxy and then its own, and its policy still holds", async () => {
  const server = await lab.startServer('--workers', '1', '--upstream-proxy', urlOf('http', ports.http))
  try {
    const sandbox = await server.create()
    const curl = async () => (await sandbox.commands.run(`curl -s a.test ${B} || :`)).stdout
    operators.targets.length = owners.targets.length = 0
    expect(await curl()).toBe(A + B)
    expect(operators.targets.splice(0)).toEqual([`${A}:80`, `${B}:80`])

    const egressProxy = {
      address: `c.test:${ports.ownTls}`,
      ...login,
      tls: { caCert: ownAuthority.cert },
    }
    await sandbox.updateNetwork({ denyOut: [B], egressProxy })
    expect(await curl()).toBe(A)
    expect([operators.targets, owners.targets]).toEqual([[`${C}:${ports.ownTls}`], [`${A}:80`]])
    expect(JSON.stringify(await sandbox.getInfo()) + server.output).not.toContain(login.password)
  } finally {
    await server.close()
  }
})
