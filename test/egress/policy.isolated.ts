import { afterAll, beforeEach, expect, test } from 'bun:test'
import { Sandbox } from 'e2b'
import { A, B, C, EVERYTHING, HIDDEN, Lab, sayAddress } from '../support/egress-lab.ts'
import { startPython } from '../support/guest-python.ts'
import { until } from '../support/until.ts'

const lab = await Lab.start()
for (const name of ['wild.test', 'x.wild.test', 'x.y.wild.test']) lab.zone.set(name, C)
const server = await lab.startServer('--workers', '1')
const sandbox = await server.create({ timeoutMs: 3_600_000, allowInternetAccess: false })
const python = await startPython(sandbox)
const echoPort = await lab.tcp((socket) => socket.pipe(socket))
await lab.http(sayAddress, 80)
await lab.https('a.test', sayAddress, 443)
afterAll(() => server.close().finally(() => lab.close()))
beforeEach(() => {
  lab.arrivals.length = lab.queries.length = 0
})

const only = (...allowOut: string[]) => sandbox.updateNetwork({ allowOut, denyOut: [EVERYTHING] })
const get = (host: string, claim = host) => python(`get('${host}', '${claim}')`)
const getOverTls = (address: string, sni: string) =>
  python(`
import ssl
s = ssl._create_unverified_context().wrap_socket(dial('${address}', 443), server_hostname='${sni}')
s.sendall(b'GET / HTTP/1.0\\r\\n\\r\\n'); drain(s).split(b'\\r\\n\\r\\n')[1]`)
const decisions = async (of: Sandbox): Promise<{ verdict: string; target: string; reason?: string }[]> =>
  (await server.events(of)).filter(({ kind }: { kind: string }) => kind === 'egress')

test('without internet access, no connection and no look-up leaves', async () => {
  expect([await get(A), await get('a.test'), await python(`dial('${A}', 80).recv(1)`)]).toEqual([
    'reset',
    'no such name',
    'reset',
  ])
  expect([...lab.arrivals, ...lab.queries]).toEqual([])
})

test('a denied domain is not reachable by its address, even if the guest never looked it up', async () => {
  await sandbox.updateNetwork({ denyOut: ['b.test'] })
  expect([await get(B), await get(B, 'a.test'), await get('b.test')]).toEqual(['reset', 'reset', 'no such name'])
  expect(await get('a.test')).toBe(A)
  expect(lab.arrivals).toEqual([A])
})

test.each([
  ['an allowed address', { allowOut: [A], denyOut: [EVERYTHING] }, [A]],
  ['an allowed range', { allowOut: [`${B}/31`], denyOut: [EVERYTHING] }, [B, C]],
  ['a denied address', { denyOut: [B] }, [A, C]],
  ['a denied range', { denyOut: [`${B}/31`] }, [A]],
  ['an allowed address in a denied range', { allowOut: [C], denyOut: [`${B}/31`] }, [A, C]],
  ['no lists', {}, [A, B, C]],
])('with %s, just the right mocks are reached', async (_, network, reached) => {
  await sandbox.updateNetwork(network)
  for (const address of [A, B, C]) expect(await get(address)).toBe(reached.includes(address) ? address : 'reset')
  expect(lab.arrivals).toEqual(reached)
})

test('an allowed wildcard covers any depth, but not the apex', async () => {
  await only('*.wild.test')
  expect([await get('x.wild.test'), await get('X.y.Wild.test'), await get('wild.test')]).toEqual([C, C, 'no such name'])
})

test("a guest's look-up of a denied domain does not reach the resolver", async () => {
  await sandbox.updateNetwork({ denyOut: ['unasked.test'] })
  lab.zone.set('unasked.test', B)
  expect([await get('unasked.test'), await get('other.test')]).toEqual(['no such name', 'no such name'])
  expect([...new Set(lab.queries)]).toEqual(['other.test'])
})

test('a denied wildcard holds for look-ups and for claimed names', async () => {
  await sandbox.updateNetwork({ denyOut: ['*.denied.test'] })
  expect([await get('x.denied.test'), await get(B, 'x.denied.test')]).toEqual(['no such name', 'reset'])
  expect([...lab.arrivals, ...lab.queries]).toEqual([])
})

test.each([[[EVERYTHING]], [['0.0.0.0/1', '128.0.0.0/1']]])(
  'with %j denied, the resolver hears of no name that is not allowed',
  async (denyOut) => {
    await sandbox.updateNetwork({ allowOut: ['a.test'], denyOut })
    expect([await get('leak.b.test'), await get(B, 'leak.c.test')]).toEqual(['no such name', 'reset'])
    expect(lab.queries).toEqual([])
  },
)

test('a domain rule holds for the address really dialled, whatever Host or SNI claims', async () => {
  await only('a.test')
  expect([await get('a.test'), await getOverTls(A, 'a.test'), await get(B)]).toEqual([A, A, 'reset'])
  expect([await get(B, 'a.test'), await getOverTls(B, 'a.test')]).toEqual([A, A])
  expect(lab.arrivals).not.toContain(B)
})

test("another site on an allowed domain's address is not allowed with it", async () => {
  await only('a.test')
  expect([await get('a.test'), await get(A, 'other.test'), await getOverTls(A, 'other.test')]).toEqual([
    A,
    'reset',
    'reset',
  ])
})

test('a name that resolves to an address that the operator has not opened is closed, even if allowed', async () => {
  await sandbox.updateNetwork({ allowOut: ['hidden.test', HIDDEN], denyOut: [EVERYTHING] })
  expect([await get('hidden.test'), await get(HIDDEN, 'hidden.test')]).toEqual(['no such name', 'reset'])
  expect(lab.queries).toContain('hidden.test')
  expect(lab.arrivals).toEqual([])
})

test.each([
  ['an address', { denyOut: [B] }],
  ['a domain', { denyOut: ['b.test'] }],
  ['all but a domain', { allowOut: ['a.test'], denyOut: [EVERYTHING] }],
])('denying %s cuts the connections that it covers, and keeps the rest', async (_, network) => {
  await sandbox.updateNetwork({})
  const open = `a, b = dial('a.test', ${echoPort}), dial('${B}', ${echoPort}); [echo(a), echo(b)]`
  expect(await python(open)).toEqual(['hi', 'hi'])
  await sandbox.updateNetwork(network)
  expect([await python('b.recv(1)'), await python('echo(a)')]).toEqual(['reset', 'hi'])
})

test('denying a domain that was never looked up cuts a connection to its address', async () => {
  lab.zone.set('late.test', '198.51.100.9')
  await sandbox.updateNetwork({})
  expect(await python(`s = dial('198.51.100.9', ${echoPort}); echo(s)`)).toBe('hi')
  await sandbox.updateNetwork({ denyOut: ['late.test'] })
  expect(await python('s.recv(1)')).toBe('reset')
})

test('while a denied domain cannot be looked up, every address that might be its own is denied', async () => {
  lab.failing.add('doubt.test')
  lab.zone.set('doubt.test', '198.51.100.10')
  await sandbox.updateNetwork({ allowOut: [C], denyOut: ['doubt.test'] })
  expect([await get('198.51.100.10'), await get(A), await get(C)]).toEqual(['reset', 'reset', C])
  expect(lab.arrivals).toEqual([C])
  const decision = await until(async () => (await decisions(sandbox)).find(({ reason }) => reason?.includes('doubt')))
  expect(decision).toMatchObject({
    target: '198.51.100.10:80',
    reason: expect.stringContaining('could not be looked up'),
  })
  lab.failing.clear()
  expect([await get('198.51.100.10'), await get(A)]).toEqual(['reset', A])
})

test('a failed look-up never allows an address, even for a name that is in both lists', async () => {
  lab.failing.add('both.test')
  await sandbox.updateNetwork({ allowOut: ['both.test'], denyOut: ['both.test', 'b.test'] })
  const ask = (address: string) => python(`echo(dial('${address}', ${echoPort}))`)
  expect([await ask(B), await ask(A)]).toEqual(['reset', 'hi'])
})

test('a denied domain that does not exist puts no address in doubt', async () => {
  await sandbox.updateNetwork({ denyOut: ['absent.test'] })
  expect(await get(A)).toBe(A)
  expect(lab.queries).toContain('absent.test')
})

test('denying a domain that cannot be looked up cuts the open connections in doubt, and keeps the rest', async () => {
  lab.failing.add('unsure.test')
  await sandbox.updateNetwork({})
  const open = `b, c = dial('${B}', ${echoPort}), dial('${C}', ${echoPort}); [echo(b), echo(c)]`
  expect(await python(open)).toEqual(['hi', 'hi'])
  await sandbox.updateNetwork({ allowOut: [C], denyOut: ['unsure.test'] })
  expect([await python('b.recv(1)'), await python('echo(c)')]).toEqual(['reset', 'hi'])
})

test('changes of policy fail no connection that each of them allows', async () => {
  await sandbox.updateNetwork({})
  await python(`
outcomes, going = set(), True
def keep_asking():
    while going:
        try: outcomes.add(get('a.test'))
        except Exception as error: outcomes.add(repr(error))
asker = threading.Thread(target=keep_asking); asker.start()`)
  for (let round = 0; round < 5; round++) await only('a.test').then(() => sandbox.updateNetwork({}))
  expect(await python('going = False; asker.join(); list(outcomes)')).toEqual([A])
})

test('the policy reads back, and bad options are refused without changing it', async () => {
  await only('A.test.', '*.wild.test')
  for (const bad of [
    { allowOut: ['010.1.1.1'] },
    { denyOut: ['1.2.3.4/33'] },
    { allowOut: ['*'] },
    { allowOut: ['a.test'] },
    { allowOut: ['https://a.test'] },
    { rules: { [A]: [] } },
    { rules: { 'a.test': [{ transform: { headers: { Host: 'b.test' } } }] } },
    { rules: { 'a.test': [{ transform: { headers: { Key: 'a\r\nb: c' } } }] } },
    { egressProxy: { address: 'c.test:70000' } },
    { dnsServers: [A] },
  ])
    expect((await server.api('PUT', `/sandboxes/${sandbox.sandboxId}/network`, bad)).status).toBe(400)
  const { network } = await Sandbox.getInfo(sandbox.sandboxId, server.client)
  expect(network).toMatchObject({ allowOut: ['a.test', '*.wild.test'], denyOut: [EVERYTHING] })
})

test('decisions appear in the timeline, and a flood of them does not', async () => {
  const other = await server.create({ network: { allowOut: ['a.test', HIDDEN], denyOut: [EVERYTHING] } })
  const inOther = await startPython(other)
  for (const host of ['a.test', B, HIDDEN, 'b.test']) await inOther(`get('${host}')`)
  await inOther(`
for port in range(1000, 1400):
    try: dial('${B}', port).close()
    except OSError: pass
0`)
  const events = await until(async () => {
    const found = await decisions(other)
    return found.length >= 50 ? found : undefined
  })
  expect(events.slice(0, 4)).toMatchObject([
    { verdict: 'allowed', target: 'a.test:80' },
    { verdict: 'denied', target: `${B}:80`, reason: 'the policy denies it' },
    { verdict: 'denied', target: `${HIDDEN}:80`, reason: 'it is not a public address' },
    { verdict: 'denied', target: 'b.test', reason: 'the policy denies the look-up' },
  ])
  expect(events.length).toBeLessThanOrEqual(150)
})
