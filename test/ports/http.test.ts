import { afterAll, describe, expect, test } from 'bun:test'
import { gzipSync } from 'node:zlib'
import { KiB, limits, MiB } from '../../src/common/limits.ts'
import { sha256 } from '../support/envd.ts'
import { hashOfBytes, PortApp, type Seen, type Step, script } from '../support/port-app.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { seededBytes } from '../support/seeded.ts'
import { Server } from '../support/server.ts'

const server = await Server.start('--workers', '1')
const app = await PortApp.create(server)
afterAll(() => server.close())

const CLOSE = { connection: 'close' }
const CHUNKED = 'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n'
const connect = (first: string) => new RawConnection(server.url, first)
const exchange = (request: string) => RawConnection.exchange(server.url, request)
const seenIn = (answer: string): Seen => JSON.parse(answer.slice(answer.indexOf('\r\n\r\n')))

describe('finding the server', () => {
  test.each([
    ['127.0.0.1', 8000, '127.0.0.1'],
    ['::1', 8001, '::1'],
    ['0.0.0.0', 8002, '127.0.0.1'],
  ])('a server on %s answers by host name, and by headers where there is no wildcard DNS', async (_, port, address) => {
    const expected = { sandbox: app.sandbox.sandboxId, address: [address, port] }
    expect(await app.seen('/', { port })).toMatchObject(expected)
    const headers = { 'e2b-sandbox-id': app.sandbox.sandboxId, 'e2b-sandbox-port': String(port) }
    expect(await (await fetch(server.url, { headers })).json()).toMatchObject(expected)
  })

  test("a sandbox's host name leads nowhere else, whatever the path and headers say", async () => {
    const headers = { 'e2b-sandbox-id': 'a'.repeat(24), 'e2b-sandbox-port': '49983', 'x-api-key': server.key }
    for (const path of ['/sandboxes', '/berth/v1/health', '/process.Process/List'])
      expect(await app.seen(path, { headers })).toMatchObject({ line: `GET ${path} HTTP/1.1` })
  })

  test('a closed port, a missing sandbox and a silent server each get a 502 of their own', async () => {
    const missing = app.fetch('/', { headers: { host: `8000-${'a'.repeat(24)}.localhost` } })
    const answers = await Promise.all([app.fetch('/', { port: 8999 }), missing, app.play(['close', null])])
    expect(answers.map(({ status }) => status)).toEqual([502, 502, 502])
    expect(await Promise.all(answers.map((answer) => answer.json()))).toMatchObject([
      { reason: 'port_closed', message: expect.stringContaining('port is not open') },
      { reason: 'sandbox_gone', message: expect.stringContaining('was not found') },
      { reason: 'bad_gateway' },
    ])
  })

  test.each(['0', '65536', '080', 'http', '80, 81'])('the port %p is refused', async (port) => {
    const headers = { 'e2b-sandbox-id': app.sandbox.sandboxId, 'e2b-sandbox-port': port }
    expect((await fetch(server.url, { headers })).status).toBe(400)
  })
})

describe('requests', () => {
  test('headers keep their case, order, duplicates and bytes', async () => {
    const lines = [
      'zEbRa: 1',
      `HOST: ${app.headers().host}`,
      'Cookie: a=1',
      'zebra: 2',
      'Cookie: b=2',
      'X-Raw: \xe9\xff',
    ]
    const answer = await exchange(`GET / HTTP/1.1\r\n${lines.join('\r\n')}\r\nConnection: close\r\n\r\n`)
    expect(seenIn(answer).headers).toEqual([...lines, 'Connection: keep-alive'])
  })

  test.each([
    'GET //a/../b/./%2e%2E/%2F?x=%zz&&y#z',
    'GET /\\{}|^`"<>',
    'GET /?',
    'OPTIONS /',
    'PROPFIND /a;b',
    'DELETE /',
  ])('%s arrives as it was sent', async (line) => {
    expect(seenIn(await exchange(app.head(line, CLOSE))).line).toBe(`${line} HTTP/1.1`)
  })

  test('a large body arrives whole, with a length or in chunks', async () => {
    const bytes = seededBytes('upload', 12 * MiB)
    for (const body of [bytes, new Blob([bytes]).stream().pipeThrough(new TransformStream())])
      expect((await app.seen('/', { method: 'POST', body })).sha256).toBe(sha256(bytes))
  })

  test('one that announces trailers is served, without them', async () => {
    const answer = await exchange(`${app.head('POST /', { trailer: 'sum', 'content-length': 4, ...CLOSE })}body`)
    expect(seenIn(answer).sha256).toBe(sha256('body'))
    expect(answer).not.toContain('trailer')
  })

  test('a client that expects 100 Continue gets it', async () => {
    using client = connect(app.head('PUT /', { expect: '100-continue', 'content-length': 4 }))
    expect(await client.head()).toStartWith('HTTP/1.1 100 ')
    client.send('body')
    expect(await client.through('}')).toContain(sha256('body'))
  })

  test('an offer to upgrade to h2c is passed over, by ports and by the API', async () => {
    const offer = { connection: 'Upgrade, HTTP2-Settings', upgrade: 'h2c', 'http2-settings': '' }
    using client = connect(`${app.head('POST /', { ...offer, 'content-length': 4 })}body`)
    expect(await client.through('}')).toContain(sha256('body'))
    client.send(app.head('GET /berth/v1/health', { ...offer, host: 'localhost' }))
    expect(await client.head()).toStartWith('HTTP/1.1 200 ')
  })

  test.each<Step>([
    ['close', null],
    ['wait', 'never'],
  ])('an early answer reaches a client that first sends all of its upload (then: %s)', async (...then) => {
    const steps = script(['send', 'HTTP/1.1 413 No\r\nContent-Length: 7\r\n\r\ntoo big'], then)
    using client = connect(app.head('POST /', { ...steps, 'content-length': 32 * MiB }))
    expect(await new Promise((sent) => client.socket.write(Buffer.alloc(32 * MiB), sent))).toBeFalsy()
    expect(await client.through('too big')).toStartWith('HTTP/1.1 413 No')
  })

  test('an upload that is cut short does not look whole to the server', async () => {
    using client = connect(`${app.head('POST /upload/cut', { 'transfer-encoding': 'chunked' })}4\r\npart\r\n`)
    await app.note('cut')
    client.socket.destroy()
    expect(await app.note('cut', 'reading')).toBe('cut short')
  })
})

describe('answers', () => {
  test('the status, its text, the headers and an encoded body are not altered', async () => {
    const body = gzipSync('packed').toString('latin1')
    const head = `HTTP/1.1 299 Fine By Me\r\nZ: \xe9\r\nsEt-CoOkIe: b=2\r\nsEt-CoOkIe: a=1\r\na: 2\r\nContent-Encoding: gzip\r\nContent-Length: ${body.length}\r\n`
    const steps = JSON.stringify([['send', `${head}\r\n${body}`]]).replace(
      /[\x7f-\xff]/g,
      (byte) => `\\u00${byte.charCodeAt(0).toString(16)}`,
    )
    expect(await exchange(app.head('GET /', { 'x-script': steps, ...CLOSE }))).toBe(
      `${head}Connection: close\r\n\r\n${body}`,
    )
  })

  test.each([
    ['HEAD', '200 OK\r\nContent-Length: 1000'],
    ['HEAD', '200 OK\r\nTransfer-Encoding: chunked'],
    ['GET', '204 No Content'],
    ['GET', '304 Not Modified\r\nContent-Length: 1000'],
  ])('%s answered with %p has no body, and the connection serves on', async (method, answer) => {
    using client = connect(app.head(`${method} /`, script(['send', `HTTP/1.1 ${answer}\r\n\r\n`])))
    expect(await client.head()).toStartWith(`HTTP/1.1 ${answer.replace('Transfer-Encoding: chunked', '')}`)
    client.send(app.head('GET /next'))
    expect(await client.through('GET /next')).toStartWith('HTTP/1.1 200 OK')
  })

  test('a status text with a control character in it still gets an answer', async () => {
    const steps = script(['send', 'HTTP/1.1 200 a\x01b\r\nContent-Length: 2\r\n\r\nok'])
    expect(await exchange(app.head('GET /', { ...steps, ...CLOSE }))).toMatch(/^HTTP\/1\.1 200 [ -~]*\r\n.*ok$/s)
  })

  test('a large answer arrives whole', async () => {
    expect(sha256(await (await app.fetch('/bytes/16')).bytes())).toBe(hashOfBytes(16))
  })

  test('an answer that ends with its connection arrives whole', async () => {
    const answer = await app.play(['send', 'HTTP/1.0 200 OK\r\n\r\n'], ['fill', 3 * MiB], ['close', null])
    expect((await answer.text()).length).toBe(3 * MiB)
  })

  test('trailers follow the body', async () => {
    using client = connect(app.head('GET /', script(['send', `${CHUNKED}1\r\nx\r\n0\r\nsum: 7\r\n\r\n`])))
    await client.head()
    expect(await client.through('\r\n\r\n')).toBe('1\r\nx\r\n0\r\nsum: 7\r\n\r\n')
  })

  test.each([
    ['GET', '1.1', '200 OK\r\nTransfer-Encoding: chunked', '0\r\n\r\n', true],
    ['GET', '1.0', '200 OK\r\nTransfer-Encoding: chunked', '0\r\n\r\n', false],
    ['HEAD', '1.1', '200 OK\r\nTransfer-Encoding: chunked', '', false],
    ['GET', '1.1', '304 Not Modified\r\nTransfer-Encoding: chunked', '', false],
    ['GET', '1.1', '200 OK\r\nContent-Length: 0', '', false],
  ])('to %s in HTTP/%s, %j announces trailers only if they can follow', async (method, version, head, body, can) => {
    const steps = script(['send', `HTTP/1.1 ${head}\r\nTrailer: sum\r\n\r\n${body}`])
    using client = connect(app.head(`${method} /`, steps, version))
    const answer = await client.head()
    expect([answer.slice(9, 12), answer.includes('Trailer: sum')]).toEqual([head.slice(0, 3), can])
  })

  test.each([
    ['chunked', `${CHUNKED}4\r\npart\r\n`, 'close'],
    ['counted', 'HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart', 'close'],
    ['unframed', 'HTTP/1.1 200 OK\r\n\r\npart', 'reset'],
  ] as const)('an answer that is cut short does not pass for success: %s', async (name, start, cut) => {
    const answer = await app.play(['send', start], ['wait', name], [cut, null])
    const outcome = answer.text().catch(() => 'failed')
    await app.release(name)
    expect(await outcome).toBe('failed')
  })

  test('an HTTP/1.0 client, which knows no chunks, learns of a cut by a reset', async () => {
    const steps = script(['send', `${CHUNKED}4\r\npart\r\n`], ['wait', 'old'], ['close', null])
    using client = connect(app.head('GET /', steps, '1.0'))
    await client.through('part')
    await app.release('old')
    expect(await client.ended()).toBe('reset')
  })

  test.each([
    [
      'events',
      `${CHUNKED.slice(0, -2)}Content-Type: text/event-stream\r\n\r\n`,
      '3\r\none\r\n',
      '3\r\ntwo\r\n0\r\n\r\n',
    ],
    ['bytes', 'HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n', 'one', 'two'],
  ])('the head, and then each of the %s, arrives before the next is sent', async (name, head, one, two) => {
    const steps = script(['send', head], ['wait', `${name}1`], ['send', one], ['wait', `${name}2`], ['send', two])
    using client = connect(app.head('GET /', steps))
    expect(await client.head()).toStartWith('HTTP/1.1 200 OK')
    await app.release(`${name}1`)
    await client.through('one')
    await app.release(`${name}2`)
    await client.through('two')
  })
})

describe('interim answers', () => {
  const PROCESSING = 'HTTP/1.1 102 Processing\r\n\r\n'
  const HINTS = 'HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\nz: 1\r\nlink: </b.js>; rel=preload\r\n\r\n'
  const FINAL = 'HTTP/1.1 201 Made\r\nContent-Length: 0\r\n\r\n'
  const statusesIn = (text: string) => [...text.matchAll(/HTTP\/1\.\d (\d+)/g)].map(([, status]) => Number(status))
  const statusesOf = async (steps: Step[], version?: string) =>
    statusesIn(await exchange(app.head('GET /', { ...script(...steps), ...CLOSE }, version)))

  test('102 and 103 arrive unaltered, before the final answer is sent', async () => {
    using client = connect(app.head('GET /', script(['send', PROCESSING + HINTS], ['wait', 'hints'], ['send', FINAL])))
    expect([await client.head(), await client.head()]).toEqual([PROCESSING, HINTS])
    await app.release('hints')
    expect(await client.head()).toStartWith('HTTP/1.1 201 Made')
  })

  test("no other does, so a server's 100 does not repeat the edge's", async () => {
    const steps = script(['send', `HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 199 Odd\r\n\r\n${FINAL}`])
    const request = app.head('PUT /', { ...steps, ...CLOSE, expect: '100-continue', 'content-length': 0 })
    expect(statusesIn(await exchange(request))).toEqual([100, 201])
  })

  test('an HTTP/1.0 client, which would take one for the final answer, gets none', async () => {
    expect(await statusesOf([['send', PROCESSING + HINTS + FINAL]], '1.0')).toEqual([201])
  })

  test('they are bounded in number and in size, and the final answer still comes', async () => {
    const many = await statusesOf([['send', PROCESSING.repeat(limits.interimAnswers + 5) + FINAL]])
    expect(many).toEqual([...Array(limits.interimAnswers).fill(102), 201])
    const large: Step[] = [
      ['send', 'HTTP/1.1 103 Early Hints\r\nLink: '],
      ['fill', 40 * KiB],
      ['send', '\r\n\r\n'],
    ]
    expect(await statusesOf([...large, ...large, ['send', FINAL]])).toEqual([103, 201])
  })

  test("a pipelined request's do not land inside the answer before it", async () => {
    const first = script(
      ['send', 'HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\none'],
      ['wait', 'first'],
      ['send', 'two'],
    )
    using client = connect(app.head('GET /', first))
    await client.through('one')
    client.send(app.head('GET /', script(['send', HINTS + FINAL], ['note', 'second'])))
    await app.note('second')
    await app.release('first')
    expect(await client.through('201 Made')).toBe(`two${HINTS}HTTP/1.1 201 Made`)
  })

  test('a server that hangs up after one is still a 502', async () => {
    expect(
      (
        await statusesOf([
          ['send', HINTS],
          ['close', null],
        ])
      ).at(-1),
    ).toBe(502)
  })
})
