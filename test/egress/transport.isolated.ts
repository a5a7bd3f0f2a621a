import { afterAll, describe, expect, test } from 'bun:test'
import { once } from 'node:events'
import type { ServerResponse } from 'node:http'
import type { Socket } from 'node:net'
import { buffer } from 'node:stream/consumers'
import { limits, MiB } from '../../src/common/limits.ts'
import { GUEST_ADDRESS } from '../../src/wire/egress.ts'
import { A, EVERYTHING, Lab, sayAddress } from '../support/egress-lab.ts'
import { startPython } from '../support/guest-python.ts'
import { soleGuest } from '../support/machine-state.ts'
import { seededBytes } from '../support/seeded.ts'
import { until } from '../support/until.ts'

const lab = await Lab.start()
const server = await lab.startServer('--workers', '1')
const sandbox = await server.create({ timeoutMs: 3_600_000 })
const python = await startPython(sandbox)
const echoPort = await lab.tcp((socket) => socket.pipe(socket))
await lab.http(sayAddress, 80)
afterAll(() => server.close().finally(() => lab.close()))

const sha256 = (bytes: Buffer) => Bun.SHA256.hash(bytes, 'hex')

/** Opens `s` in the guest, and gives the mock's end of it. */
async function connection(): Promise<Socket> {
  const { promise, resolve } = Promise.withResolvers<Socket>()
  await python(`s = dial('a.test', ${await lab.tcp(resolve)}); 0`)
  return promise
}

// Under a domain rule the gateway first listens for a name, and must then pass on what it heard.
describe.each([
  ['with no policy', {}],
  ['under a domain rule', { allowOut: ['a.test'], denyOut: [EVERYTHING] }],
])('%s', (_, network) => {
  test('a large transfer arrives byte for byte, each way', async () => {
    await sandbox.updateNetwork(network)
    const [far, bytes] = [await connection(), seededBytes('transfer', 24 * MiB)]
    far.end(bytes)
    const hash = await python('import hashlib; data = drain(s); hashlib.sha256(data).hexdigest()')
    expect(hash).toBe(sha256(bytes))
    const [back] = await Promise.all([buffer(far), python('s.sendall(data); s.close()')])
    expect(sha256(back)).toBe(sha256(bytes))
  })

  test.each(['', 'PING', 'GET /'])('a guest that sends %j and half-closes gets its answer', async (text) => {
    const send = `s.sendall(${JSON.stringify(text)}.encode()); s.shutdown(socket.SHUT_WR)`
    expect(await python(`s = dial('a.test', ${echoPort}); ${send}; drain(s)`)).toBe(text)
  })

  test('a server can speak first', async () => {
    const port = await lab.tcp((socket) => socket.end('220 hello'))
    expect(await python(`drain(dial('a.test', ${port}))`)).toBe('220 hello')
  })

  test('an event stream arrives as it is sent', async () => {
    const { promise, resolve } = Promise.withResolvers<ServerResponse>()
    const port = await lab.http((_, response) => resolve(response))
    const curl = await sandbox.commands.run(`curl -sSN a.test:${port}`, { background: true })
    for (const event of ['data: 1\n\n', 'data: 2\n\n']) {
      ;(await promise).write(event)
      await until(() => curl.stdout.endsWith(event))
    }
    ;(await promise).end()
    expect((await curl.wait()).stdout).toBe('data: 1\n\ndata: 2\n\n')
  })
})

test("an upstream's reset does not pass for an orderly end", async () => {
  await sandbox.updateNetwork({})
  const far = await connection()
  far.write('half')
  expect(await python('s.recv(9)')).toBe('half')
  far.resetAndDestroy()
  expect(await python('drain(s)')).toBe('reset')
})

test("nor does a guest's", async () => {
  const far = await connection()
  const ending = once(far.resume(), 'end').catch((error) => error.code)
  await python(`s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0)); s.close()`)
  expect(await ending).toBe('ECONNRESET')
})

test('a guest that does not read holds its upstream back', async () => {
  const far = await connection()
  const piece = Buffer.alloc(MiB)
  let sent = 0
  for (; sent < 200; sent++) {
    if (!far.write(piece) && !(await Promise.race([once(far, 'drain'), Bun.sleep(300)]))) break
  }
  expect(sent).toBeLessThan(64)
  far.end()
  expect(await python('len(drain(s))')).toBe((sent + 1) * MiB)
})

test('a connection that the upstream refuses is reset', async () => {
  expect(await python(`dial('${A}', 1).recv(1)`)).toBe('reset')
})

test('UDP other than DNS is refused, every time', async () => {
  const code = `
def udp():
    u = socket.socket(type=socket.SOCK_DGRAM); u.settimeout(20); u.connect(('${A}', 443)); u.send(b'x')
    try: u.recv(1)
    except ConnectionRefusedError: return 1
sum(udp() for _ in range(20))`
  expect(await python(code)).toBe(20)
})

test('a guest has no IPv6 address but its loopback', async () => {
  expect(await python(`[line.split()[-1] for line in open('/proc/net/if_inet6')]`)).toEqual(['lo'])
})

test('a sandbox cannot reach another: the address that they share is its own', async () => {
  const other = await server.create()
  const listen = `l = socket.create_server(('0.0.0.0', 7000)); dial('${GUEST_ADDRESS}', 7000).getpeername()`
  expect(await (await startPython(other))(listen)).toEqual([GUEST_ADDRESS, 7000])
  expect(await python(`dial('${GUEST_ADDRESS}', 7000)`)).toContain('ConnectionRefusedError')
  await other.kill()
})

test('connections are bounded, and the room comes back', async () => {
  let open = 0
  const port = await lab.tcp((socket) => {
    open++
    socket.on('close', () => open--).pipe(socket)
  })
  const code = `
import resource; resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
held = []
while len(held) < ${2 * limits.outboundConnections}: held.append(dial('${A}', ${port})); echo(held[-1])
'unbounded'`
  expect(await python(code)).toBe('reset')
  expect(open).toBeLessThanOrEqual(limits.outboundConnections)
  expect(open).toBeGreaterThan(limits.outboundConnections - 20)
  await python('held.clear()')
  await until(() => open === 0)
  expect(await python(`get('a.test')`)).toBe(A)
})

test('nothing that a guest sends makes its bridge fall over', async () => {
  const rules = { 'a.test': [{ transform: { headers: { 'X-Key': 'k' } } }] }
  await sandbox.updateNetwork({ denyOut: ['b.test'], rules })
  const [before, execution] = [await soleGuest(server, sandbox), await server.execution(sandbox)]
  const code = `
import random, ssl
random.seed(1)
out = ssl.MemoryBIO()
try: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), out, server_hostname='a.test').do_handshake()
except ssl.SSLWantReadError: hello = out.read()
query = b'\\0\\1\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\1a\\4test\\0\\0\\1\\0\\1'
def spoil(good):
    at = random.randrange(len(good))
    return random.choice([good[:at], good[:at] + random.randbytes(1) + good[at + 1:], good + random.randbytes(at)])
u = socket.socket(type=socket.SOCK_DGRAM)
for n in range(150):
    u.sendto(spoil(query), ('${A}', 53))
    with dial('${A}', random.choice([80, ${echoPort}])) as s:
        s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', n % 2, 0))
        try: s.sendall(spoil(random.choice([hello, b'GET / HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n', b'A' * 99999])))
        except OSError: pass
get('a.test')`
  expect(await python(code)).toBe(A)
  expect(await soleGuest(server, sandbox)).toEqual(before)
  expect(await server.execution(sandbox)).toEqual(execution)
})

test('look-ups are bounded', async () => {
  const code = `
for n in range(${3 * limits.lookupsAtOnce}):
    u.sendto(b'\\0\\1\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\7slow%03d\\4test\\0\\0\\1\\0\\1' % n, ('${A}', 53))
get('${A}')`
  expect(await python(code)).toBe(A)
  const asked = () => new Set(lab.queries.filter((name) => name.startsWith('slow'))).size
  await until(() => asked() >= limits.lookupsAtOnce)
  expect(asked()).toBe(limits.lookupsAtOnce)
})
