import { afterAll, beforeEach, expect, test } from 'bun:test'
import { X509Certificate } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync, statSync } from 'node:fs'
import type { RequestListener } from 'node:http'
import { createServer } from 'node:tls'
import { Secret } from 'e2b'
import { HOUR, MiB } from '../../src/common/limits.ts'
import { certifyHost, generateAuthority } from '../../src/control/certificates.ts'
import { guestCommand } from '../../src/wire/guest-layout.ts'
import { A, B, Lab } from '../support/egress-lab.ts'
import { startPython } from '../support/guest-python.ts'
import { pathsIn, soleGuest } from '../support/machine-state.ts'
import { pipInstall, softwareSite } from '../support/mock-sites.ts'
import { seededBytes } from '../support/seeded.ts'
import { until } from '../support/until.ts'

const VALUE = `sk-${seededBytes('secret', 16).toString('hex')}`
const LITERAL = `lit-${seededBytes('literal', 16).toString('hex')}`
const BEARER = `Bearer ${VALUE}`

const lab = await Lab.start()
for (const name of ['x.wild.test', 'exact.wild.test']) lab.zone.set(name, B)
const server = await lab.startServer('--workers', '1')
await Secret.create('key', VALUE, server.client)
const setting = (Authorization: string) => [{ transform: { headers: { Authorization } } }]
const rules = {
  'a.test': setting(`Bearer ${Secret.fill('key')}`),
  '*.wild.test': setting('wild'),
  'exact.wild.test': setting(LITERAL),
}
const sandbox = await server.create({ timeoutMs: 3_600_000, network: { rules } })
const python = await startPython(sandbox)
const site = await softwareSite(sandbox, lab.folder)
afterAll(() => server.close().finally(() => lab.close()))

/** Each request's Authorization headers. No mock echoes them, so the guest has no fair way to learn one. */
const seen: string[] = []
const note: RequestListener = (request, response) => {
  seen.push(request.headersDistinct.authorization?.join() ?? 'none')
  if (request.url === '/') response.end('ok')
  else if (request.url === '/echo') request.pipe(response)
  else site(request, response)
}
await lab.http(note, 80)
const upstream = await lab.https('a.test', note, 443)
beforeEach(() => {
  seen.length = 0
})

await python(`
import http.client, ssl, time, urllib.request
trust = ssl.create_default_context()
def secure(port=443, name='a.test'): return trust.wrap_socket(dial(name, port), server_hostname=name)
def client(port=443, name='a.test'): return http.client.HTTPSConnection(name, port, context=trust, timeout=60)
def ask(c, method='GET', path='/', **headers):
    c.request(method, path, headers=headers)
    answer = c.getresponse()
    return f'{answer.status} {answer.read().decode()}'
0`)

const run = async (command: string) => (await sandbox.commands.run(command, { timeoutMs: 0 })).stdout.trim()
const bun = guestCommand('agent').slice(0, -1).join(' ')

test.each([
  ['curl', 'curl -sS https://a.test', 'ok'],
  ['git', 'git clone -q https://a.test/repo.git secure && cat secure/file', 'cloned'],
  ['pip', pipInstall('https://a.test'), 'tiny is here'],
  ["Node's https", `${bun} -e "https.get('https://a.test', (answer) => answer.pipe(process.stdout))"`, 'ok'],
])('%s trusts the gateway from first boot, and its requests get the credentials', async (_, command, output) => {
  expect(await run(command)).toBe(output)
  expect([...new Set(seen)]).toEqual([BEARER])
})

test("so does Python's urllib", async () => {
  expect(await python(`urllib.request.urlopen('https://a.test').read()`)).toBe('ok')
  expect(seen).toEqual([BEARER])
})

test('plain HTTP gets no credentials, and git clones over it', async () => {
  expect(await run('git clone -q http://a.test/repo.git plain && cat plain/file')).toBe('cloned')
  expect([...new Set(seen)]).toEqual(['none'])
})

test('a host with no rule keeps its own certificate, and git clones from it', async () => {
  const { port } = await lab.https('b.test', note)
  await sandbox.files.write('/tmp/lab.pem', lab.authority.cert)
  const clone = `GIT_SSL_CAINFO=/tmp/lab.pem git clone -q https://b.test:${port}/repo.git other && cat other/file`
  expect(await run(clone)).toBe('cloned')
  expect([...new Set(seen)]).toEqual(['none'])
})

test("every request on a connection gets them, in place of the guest's own header", async () => {
  expect(await python(`c = client(); [ask(c), ask(c, authorization='mine')]`)).toEqual(['200 ok', '200 ok'])
  expect(seen).toEqual([BEARER, BEARER])
})

test('a client that is slow to start its handshake gets them too', async () => {
  const code = `c = client(); s = dial('a.test', 443); time.sleep(1); c.sock = trust.wrap_socket(s, server_hostname='a.test')`
  expect(await python(`${code}; ask(c)`)).toBe('200 ok')
  expect(seen).toEqual([BEARER])
})

test.each([
  ['another Host', `ask(client(), Host='b.test')`, /^403/],
  ['a whole URL as its target', `ask(client(), path='https://b.test/', Host='a.test')`, /^400/],
  ['two Hosts', `ask(client(), Host='a.test', host='b.test')`, /^400/],
  ['TRACE', `ask(client(), 'TRACE')`, /^403/],
  ['another Host for an upgrade', `ask(client(), Host='b.test', Connection='Upgrade', Upgrade='websocket')`, /^403/],
])('a request with %s is not sent', async (_, code, status) => {
  expect(await python(code)).toMatch(status)
  expect(seen).toEqual([])
})

test('no request is sent to an upstream whose certificate is untrusted, or for another name', async () => {
  const untrusted = await lab.https('a.test', note, 0, await generateAuthority('Lab'))
  for (const { port } of [untrusted, await lab.https('b.test', note)])
    expect(await python(`ask(client(${port}))`)).toMatch(/^502 .*could not be reached or verified/)
  expect(seen).toEqual([])
})

test('an SNI claimed at another address does not take the credentials there', async () => {
  lab.arrivals.length = 0
  await python(`c = client(); c.sock = trust.wrap_socket(dial('${B}', 443), server_hostname='a.test'); ask(c)`)
  expect(lab.arrivals).toEqual([A])
})

test('a wildcard rule covers its hosts, and an exact rule comes first', async () => {
  const { port } = await lab.https('*.wild.test', note)
  await python(`[ask(client(${port}, name)) for name in ['x.wild.test', 'exact.wild.test']]`)
  expect(seen).toEqual(['wild', LITERAL])
})

test('the certificate that the gateway holds is short-lived, for one host, and cannot sign', async () => {
  const pem = await python(`ssl.DER_cert_to_PEM_cert(secure(443, 'x.wild.test').getpeercert(True))`)
  const { subjectAltName, ca, validTo } = new X509Certificate(String(pem))
  expect({ subjectAltName, ca }).toEqual({ subjectAltName: 'DNS:x.wild.test', ca: false })
  expect(Date.parse(validTo) - Date.now()).toBeLessThanOrEqual(HOUR)
})

test('bodies stream both ways', async () => {
  const code = `
c = client(); c.putrequest('POST', '/echo'); c.putheader('Transfer-Encoding', 'chunked'); c.endheaders()
c.send(b'3\\r\\none\\r\\n'); answer = c.getresponse(); first = answer.read(3)
c.send(b'3\\r\\ntwo\\r\\n0\\r\\n\\r\\n'); [first, answer.read()]`
  expect(await python(code)).toEqual(['one', 'two'])
  const roundTrip = `curl -sS -T big -X POST https://a.test/echo -o back && cmp big back && echo same`
  expect(await run(`head -c ${8 * MiB} /dev/urandom >big && ${roundTrip}; rm big back`)).toBe('same')
})

/** An upstream that gives one answer, as it is written here, and hangs up. */
async function answering(answer: string | Buffer): Promise<number> {
  const pair = await certifyHost(lab.authority, 'a.test')
  return lab.listen(createServer(pair, (socket) => socket.on('error', () => {}).once('data', () => socket.end(answer))))
}

test('an answer that ends with its connection arrives whole, and one cut short does not pass for whole', async () => {
  const whole = await answering(`HTTP/1.1 200 OK\r\n\r\n${'x'.repeat(8 * MiB)}`)
  const slowly = `c = client(${whole}); c.request('GET', '/'); time.sleep(0.3); len(c.getresponse().read())`
  expect(await python(slowly)).toBe(8 * MiB)
  const short = await answering('HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n')
  expect(await python(`ask(client(${short}))`)).toMatch(/IncompleteRead|RemoteDisconnected|reset/)
})

test('nor does an answer whose upstream is reset', async () => {
  const pair = await certifyHost(lab.authority, 'a.test')
  const mock = createServer(pair, (socket) => socket.on('error', () => {}).write('HTTP/1.1 200 OK\r\n\r\nhalf'))
  const [arrival, port] = [once(mock, 'connection'), await lab.listen(mock)]
  expect(await python(`c = client(${port}); c.request('GET', '/'); r = c.getresponse(); r.read(4)`)).toBe('half')
  ;(await arrival)[0].resetAndDestroy()
  expect(await python('r.read()')).toMatch(/IncompleteRead|reset/)
})

test('a WebSocket gets the credentials, and then passes both ways', async () => {
  upstream.server.on('upgrade', (request, socket) => {
    seen.push(request.headers.authorization ?? 'none')
    const accept = Bun.SHA1.hash(
      `${request.headers['sec-websocket-key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`,
      'base64',
    )
    socket.write(
      `HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: ${accept}\r\n\r\n`,
    )
    socket.once('data', () => socket.write('\x81\x04pong', 'latin1'))
  })
  const program = `w = new WebSocket('wss://a.test'); w.onopen = () => w.send('ping'); w.onmessage = (m) => process.exit(console.log(m.data))`
  expect(await run(`${bun} -e "var ${program}"`)).toBe('pong')
  expect(seen).toEqual([BEARER])
})

test('neither a flood of requests nor a broken answer makes the bridge fall over', async () => {
  const before = await soleGuest(server, sandbox)
  await python(
    `s = secure(); s.sendall(b'GET / HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n' * 2000 + b'\\0\\r\\n\\r\\n'); drain(s); 0`,
  )
  expect(seen.length).toBeLessThan(100)
  for (const answer of ['junk', 'HTTP/1.1 200 \x01\r\n\r\n', 'HTTP/1.1 101 OK\r\n\r\n', 'HTTP/1.1 000 No\r\n\r\n'])
    await python(`ask(client(${await answering(answer)}))`)
  await python(`s = secure(); s.sendall(b'CONNECT a.test:443 HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n'); drain(s)`)
  expect(await python('ask(client())')).toBe('200 ok')
  expect(await soleGuest(server, sandbox)).toEqual(before)
})

test("a secret is its tenant's alone, and its value cannot be read back", async () => {
  const { key } = (await server.api('POST', '/berth/v1/keys', { tenant: 'other' })).body
  const other = { ...server.client, apiKey: key }
  const info = await Secret.getInfo('key', server.client)
  expect(await Secret.list(server.client).nextItems()).toEqual([info])
  expect(JSON.stringify((await server.api('GET', '/secrets/key')).body)).not.toContain(VALUE)
  await expect(Secret.create('KEY', 'again', server.client)).rejects.toThrow('already')

  expect(await Secret.list(other).nextItems()).toEqual([])
  expect([await Secret.exists(info.secretId, other), await Secret.destroy(info.secretId, other)]).toEqual([
    false,
    false,
  ])
  await expect(Secret.update(info.secretId, 'theirs', other)).rejects.toThrow('not found')
  await expect(server.create({ ...other, network: { rules } })).rejects.toThrow('"key" was not found')
})

test('the credentials are nowhere in the data folder, the logs, the timeline or a snapshot of the guest', async () => {
  const planted = `planted-${seededBytes('planted', 16).toString('hex')}`
  await python(`planted = '${planted}'; ask(client())`)
  await sandbox.createSnapshot()
  const files = pathsIn(server, '**').filter((path) => !path.includes('/artifacts/'))
  const contents = files.flatMap((path) => {
    if (!statSync(path, { throwIfNoEntry: false })?.isFile() || path.includes('/executions/')) return []
    const bytes = readFileSync(path)
    return bytes.length > 4 && bytes.readUInt32LE() === 0xfd2fb528 ? Bun.zstdDecompressSync(bytes) : bytes
  })
  const timeline = await until(async () => JSON.stringify(await server.events(sandbox)).match(/.*"injected".*/)?.[0])
  const notes = pathsIn(server, 'workers/*/executions/**/*.{json,log}').map((path) => readFileSync(path))
  const everything = [...contents, ...notes, Buffer.from(timeline + server.output)]
  const holds = (text: string) => everything.some((bytes) => bytes.includes(text))
  // What the guest does know is found, so the search can see into its memory.
  expect([planted, VALUE, LITERAL].map(holds)).toEqual([true, false, false])
})

test('a changed secret takes effect at once, even on an open connection, and so does a deleted one', async () => {
  await python('c = client(); ask(c)')
  await Secret.update('key', 'second', server.client)
  await python('ask(c)')
  await Secret.destroy('key', server.client)
  expect(await python('ask(c)')).toMatch(/^403 .*"key" was not found/)
  expect(await python('ask(client())')).toBe('reset')
  expect(seen).toEqual([BEARER, 'Bearer second'])
  await until(async () => JSON.stringify(await server.events(sandbox)).includes('was not found'))
})

test('removing a rule cuts the connections that had its credentials', async () => {
  await python(`s = secure(443, 'x.wild.test'); 0`)
  await sandbox.updateNetwork({})
  expect(await python('s.recv(1)')).toMatch(/^(reset|)$/)
})
