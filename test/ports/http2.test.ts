import { afterAll, describe, expect, test } from 'bun:test'
import { once } from 'node:events'
import { rmSync } from 'node:fs'
import {
  type ClientHttp2Stream,
  connect,
  constants,
  type IncomingHttpHeaders,
  type OutgoingHttpHeaders,
} from 'node:http2'
import { buffer } from 'node:stream/consumers'
import { connect as connectTls } from 'node:tls'
import { MiB } from '../../src/common/limits.ts'
import { envelope, isRunning, STREAM_TYPE, sh, sha256 } from '../support/envd.ts'
import { PortApp, type Step, script } from '../support/port-app.ts'
import { seededBytes } from '../support/seeded.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { localhostCertificate } from './certificate.ts'

const { folder, paths } = await localhostCertificate()
const server = await Server.start(
  ...['--workers', '1', '--host', 'localhost', '--tls-cert', paths.cert, '--tls-key', paths.key],
)
const app = await PortApp.create(server)
const { sandbox } = app
const session = connect(server.url)
afterAll(async () => {
  session.destroy()
  await server.close()
  rmSync(folder, { recursive: true })
})

const toAgent = (method: string, path: string) => ({ ':method': method, ':path': path, ...server.headersFor(sandbox) })
const toPort = (method: string, path: string) => ({
  ':method': method,
  ':path': path,
  ':authority': sandbox.getHost(8000),
})
const playing = (...steps: Step[]) => ({ ...toPort('GET', '/'), ...script(...steps) })
const open = (headers: OutgoingHttpHeaders, signal?: AbortSignal) =>
  session.request(headers, { signal }).on('error', () => {})

async function answerTo(stream: ClientHttp2Stream) {
  const [headers] = (await once(stream, 'response')) as [IncomingHttpHeaders]
  return { status: Number(headers[':status']), headers, body: await buffer(stream) }
}

function ask(headers: OutgoingHttpHeaders, body?: Buffer | string) {
  const stream = open(headers)
  return answerTo(stream.writableEnded ? stream : stream.end(body))
}

async function resetCode(stream: ClientHttp2Stream): Promise<number> {
  stream.resume()
  await until(() => stream.destroyed)
  return stream.rstCode
}

describe('HTTP/2', () => {
  test('the REST API answers, refuses, and bounds a body', async () => {
    const timeout = { ':method': 'POST', ':path': `/sandboxes/${sandbox.sandboxId}/timeout`, 'x-api-key': server.key }
    const listed = await ask({ ':path': '/v2/sandboxes', 'x-api-key': server.key })
    expect(JSON.parse(String(listed.body))).toMatchObject([{ sandboxID: sandbox.sandboxId }])
    expect((await ask(timeout, '{"timeout":3600}')).status).toBe(204)
    expect((await ask({ ...timeout, 'x-api-key': 'wrong' }, '{}')).status).toBe(401)
    expect((await ask(timeout, Buffer.alloc(4 * MiB, ' '))).status).toBe(413)
    expect(session.alpnProtocol).toBe('h2')
  })

  test('300 commands stream on one connection, a file is read meanwhile, and leaving kills nothing', async () => {
    const { pid } = await sandbox.commands.run('exec sleep 1000', { background: true, timeoutMs: 0 })
    const attach = () => open({ ...toAgent('POST', '/process.Process/Connect'), ...STREAM_TYPE })
    const streams = Array.from({ length: 300 }, () => attach().end(envelope({ process: { pid } })))
    await Promise.all(streams.map((stream) => once(stream, 'data')))
    expect(String((await ask(toAgent('GET', '/files?path=/etc/passwd'))).body)).toStartWith('root:')
    for (const stream of streams) stream.close(constants.NGHTTP2_CANCEL)
    expect(await isRunning(sandbox, 'sleep 1000')).toBe(true)
  })

  test('a large file goes up and comes down whole', async () => {
    const bytes = seededBytes('h2', 16 * MiB)
    expect((await ask(toAgent('POST', '/files?path=large'), bytes)).status).toBe(200)
    for (const headers of [{}, { 'accept-encoding': 'gzip' }]) {
      const { body } = await ask({ ...toAgent('GET', '/files?path=large'), ...headers })
      expect(sha256('accept-encoding' in headers ? Bun.gunzipSync(new Uint8Array(body)) : body)).toBe(sha256(bytes))
    }
  })

  const cuts: [string, (headers: OutgoingHttpHeaders) => { stream: ClientHttp2Stream; cut(): void }][] = [
    [
      'its stream is reset',
      (headers) => {
        const abort = new AbortController()
        return { stream: open(headers, abort.signal), cut: () => abort.abort() }
      },
    ],
    [
      'its connection is lost',
      (headers) => {
        const socket = connectTls({ host: 'localhost', port: Number(new URL(server.url).port), ALPNProtocols: ['h2'] })
        const own = connect(server.url, { createConnection: () => socket }).on('error', () => {})
        return { stream: own.request(headers).on('error', () => {}), cut: () => socket.destroy() }
      },
    ],
  ]

  test.each(cuts)('an upload replaces nothing if %s', async (_, begin) => {
    await sh(sandbox, 'mkdir -p cut; echo -n old >cut/kept')
    const size = async () =>
      Number(
        await sh(sandbox, 'stat -Lc %s /proc/1/fd/* 2>/dev/null | grep -cx "2[0-9]\\{5\\}" || :', { user: 'root' }),
      )
    const { stream, cut } = begin(toAgent('POST', '/files?path=cut/kept'))
    stream.write(Buffer.alloc(300_000))
    await until(size)
    cut()
    await until(async () => !(await size()))
    expect(await sh(sandbox, 'ls -A cut; head -c 9 cut/kept')).toBe('kept\nold')
  })

  test.each(cuts)("an upload does not look whole to a port's server if %s", async (how, begin) => {
    const name = how.replaceAll(' ', '-')
    const { stream, cut } = begin(toPort('POST', `/upload/${name}`))
    stream.write('part')
    await app.note(name)
    cut()
    expect(await app.note(name, 'reading')).toBe('cut short')
  })

  test.each(cuts)('a REST call is not made if %s before its body ends', async (_, begin) => {
    const newKey = { ':method': 'POST', ':path': '/berth/v1/keys', 'x-api-key': server.key }
    const { stream, cut } = begin(newKey)
    await new Promise((written) => stream.write('{"tenant":"cut"}', written))
    await ask(newKey, '{"tenant":"before"}')
    cut()
    await ask(newKey, '{"tenant":"after"}')
    expect((await server.api('GET', '/berth/v1/keys')).body).not.toContainEqual(
      expect.objectContaining({ tenant: 'cut' }),
    )
  })

  test('a body that is longer than its length never reaches a port as a second request', async () => {
    const stream = open({ ...toPort('POST', '/upload/long'), 'content-length': 2 })
    stream.write('a')
    await app.note('long')
    stream.end(`b${app.head('GET /upload/smuggled')}`)
    expect(await app.note('long', 'reading')).toBe('cut short')
    expect(await (await app.fetch('/note/smuggled')).text()).toBe('')
  })

  test('a download that fails midway ends in a reset, and not as if whole', async () => {
    const doomed = await server.create()
    await sh(doomed, 'truncate -s 1G sparse')
    const streams = [{}, { 'accept-encoding': 'gzip' }].map((headers) =>
      open({ ':path': '/files?path=sparse', ...server.headersFor(doomed), ...headers }),
    )
    await Promise.all(streams.map((stream) => once(stream, 'response')))
    await doomed.kill()
    for (const stream of streams) expect(await resetCode(stream)).toBe(constants.NGHTTP2_INTERNAL_ERROR)
  })

  test("a port's server gets HTTP/1.1, with one Host and one Cookie", async () => {
    const { body } = await ask({ ...toPort('PUT', '//odd/../path?%zz'), cookie: ['a=1', 'b=2'], z: ['1', '2'] }, 'body')
    const seen = JSON.parse(String(body))
    expect(seen).toMatchObject({ line: 'PUT //odd/../path?%zz HTTP/1.1', sha256: sha256('body') })
    expect(seen.headers.slice(0, 4)).toEqual([`host: ${sandbox.getHost(8000)}`, 'z: 1', 'z: 2', 'cookie: a=1; b=2'])
  })

  test("a port's answer keeps its repeated headers, and loses those that HTTP/2 forbids", async () => {
    const lines =
      'Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nKeep-Alive: timeout=5\r\nHTTP2-Settings: x\r\nETag: 1\r\nETag: 1'
    const { status, headers } = await ask(playing(['send', `HTTP/1.1 200 OK\r\n${lines}\r\nContent-Length: 0\r\n\r\n`]))
    expect({ status, ...headers }).toMatchObject({ status: 200, 'set-cookie': ['a=1', 'b=2'], etag: '1' })
  })

  test("a port's 102 and 103 arrive before its final answer is sent, without what HTTP/2 forbids", async () => {
    const hints = 'Link: </a>\r\nlink: </b>\r\nConnection: keep-alive\r\nContent-Length: 0\r\nETag: 1\r\nETag: 1'
    const stream = open(
      playing(
        ['send', `HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\n${hints}\r\n\r\n`],
        ['wait', 'hints'],
        ['send', 'HTTP/1.1 201 Made\r\nContent-Length: 2\r\n\r\nok'],
      ),
    )
    const interim: object[] = []
    stream.on('headers', (headers) => interim.push(Object.fromEntries(Object.entries(headers))))
    await until(() => interim.length === 2)
    expect(interim).toEqual([{ ':status': 102 }, { ':status': 103, link: '</a>, </b>', etag: '1' }])
    const [{ status, body }] = await Promise.all([answerTo(stream), app.release('hints')])
    expect([status, String(body)]).toEqual([201, 'ok'])
  })

  test.each([
    ['HEAD', 200],
    ['GET', 204],
    ['GET', 304],
  ])('%s answered with %d has no body', async (method, status) => {
    const answer = await ask({ ...playing(['send', `HTTP/1.1 ${status} X\r\n\r\n`]), ':method': method })
    expect([answer.status, answer.body.length]).toEqual([status, 0])
  })

  test('a closed port, and a status that HTTP/2 cannot carry, are a 502', async () => {
    expect((await ask({ ':authority': sandbox.getHost(8999) })).status).toBe(502)
    const odd = await ask(playing(['send', 'HTTP/1.1 999 X\r\nContent-Encoding: gzip\r\nContent-Length: 0\r\n\r\n']))
    expect([odd.status, odd.headers['content-encoding']]).toEqual([502, undefined])
  })

  test('large bodies pass through a port both ways, and an early answer gets through', async () => {
    const bytes = seededBytes('mirror', 8 * MiB)
    expect(sha256((await ask(toPort('POST', '/mirror'), bytes)).body)).toBe(sha256(bytes))
    const refusal = playing(['send', 'HTTP/1.1 413 No\r\nContent-Length: 2\r\n\r\nno'], ['wait', 'never'])
    expect(String((await ask({ ...refusal, ':method': 'POST' }, bytes)).body)).toBe('no')
  })

  test("an event arrives as it is sent, and a port's answer that is cut short ends in a reset", async () => {
    const stream = open(playing(['send', 'HTTP/1.1 200 OK\r\n\r\nevent'], ['wait', 'cut'], ['reset', null]))
    expect(String(await once(stream, 'data'))).toBe('event')
    await app.release('cut')
    expect(await resetCode(stream)).toBe(constants.NGHTTP2_INTERNAL_ERROR)
  })

  test("a client that resets its stream releases the port's connection", async () => {
    const stream = open(playing(['drain', 'left']))
    await app.note('left')
    stream.close(constants.NGHTTP2_CANCEL)
    expect(await app.note('left', 'open')).toBe('reset')
  })

  test('large headers pass', async () => {
    const big = 'x'.repeat(40_000)
    expect(JSON.parse(String((await ask({ ...toPort('GET', '/'), big })).body)).headers.join()).toContain(big)
  })
})
