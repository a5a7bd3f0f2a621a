import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { rmSync } from 'node:fs'
import { get } from 'node:http'
import { connect as connectHttp2 } from 'node:http2'
import { get as getSecurely } from 'node:https'
import { connect, createServer } from 'node:net'
import { connect as connectTls, createServer as createTlsServer } from 'node:tls'
import fc from 'fast-check'
import { SocketLink } from '../../src/channels/socket-link.ts'
import { limits } from '../../src/common/limits.ts'
import { createHttpServer } from '../../src/edge/http-server.ts'
import { write } from '../../src/edge/responses.ts'
import { allocate, hold, LARGE, release } from '../../src/wire/buffers.ts'
import { encodeFrame, FrameType, payloadOf } from '../../src/wire/frame.ts'
import { localhostCertificate } from '../ports/certificate.ts'
import { holds } from '../support/property.ts'

test('a large buffer lasts exactly as long as it is held, through any of its large parts', () =>
  holds(
    fc.property(fc.array(fc.tuple(fc.boolean(), fc.nat(LARGE))), (steps) => {
      const bytes = allocate(2 * LARGE)
      let holders = 1
      for (const [isHold, start] of steps) {
        if (holders === 0) break
        ;(isHold ? hold : release)(bytes.subarray(start))
        holders += isHold ? 1 : -1
        expect(bytes.length).toBe(holders > 0 ? 2 * LARGE : 0)
      }
    }),
  ))

test('what was not allocated here, or only a small part of what was, cannot be released', () => {
  const [foreign, own] = [Buffer.alloc(LARGE), allocate(LARGE)]
  release(foreign)
  release(own.subarray(1))
  expect([foreign.length, own.length]).toEqual([LARGE, LARGE])
})

// Freeing relies on Bun having taken a write's bytes by the time of its callback. These writers run far ahead of their
// readers, and each new piece is likely to get the memory of the last one freed.

const PIECES = 128
const piece = (index: number) => allocate(limits.recordPayload).fill(index)
const EXPECTED = Bun.hash(Buffer.concat(Array.from({ length: PIECES }, (_, index) => piece(index))))
const { folder, pair: keys } = await localhostCertificate()
afterAll(() => rmSync(folder, { recursive: true }))
const client = { host: '127.0.0.1', rejectUnauthorized: false }

async function listening(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening')
  return { port: server.address().port, [Symbol.dispose]: () => server.close() }
}

const answerOf = async (request) => ({ body: (await once(request, 'response'))[0], connection: request })

test.each([
  ['HTTP/1.1', undefined, (port) => answerOf(get({ ...client, port }))],
  ['HTTPS', keys, (port) => answerOf(getSecurely({ ...client, port }))],
  [
    'HTTP/2',
    keys,
    (port) => {
      const connection = connectHttp2(`https://127.0.0.1:${port}`, client)
      return { body: connection.request().end(), connection }
    },
  ],
])('an answer over %s is freed piece by piece, and reaches a slow client whole', async (_, tls, ask) => {
  const written: Buffer[] = []
  const server = createHttpServer(tls).on('request', async (_, response) => {
    while (written.length < PIECES) {
      written.push(piece(written.length))
      await write(response, written.at(-1))
    }
    response.end()
  })
  using listener = await listening(server)
  const { body, connection } = await ask(listener.port)
  await Bun.sleep(100)
  const chunks = await body.toArray()
  connection.destroy()
  expect(Bun.hash(Buffer.concat(chunks))).toBe(EXPECTED)
  expect(written.filter(({ length }) => length === 0).length).toBeGreaterThan(PIECES / 2)
})

test.each([
  ['TCP', createServer, connect],
  ['TLS', (accept) => createTlsServer(keys, accept), connectTls],
])('frames over %s are freed once written, and reach a slow peer whole', async (_, serve, dial) => {
  const sent: Buffer[] = []
  using listener = await listening(
    serve(async (socket) => {
      const link = new SocketLink(socket)
      while (sent.length < PIECES) {
        sent.push(encodeFrame(FrameType.data, 1, { payload: piece(sent.length) }))
        link.send(sent.at(-1))
        release(sent.at(-1))
        await new Promise(setImmediate)
      }
    }),
  )
  const link = new SocketLink(dial({ ...client, port: listener.port }))
  link.socket.pause()
  await Bun.sleep(100)
  link.socket.resume()
  const received: Buffer[] = []
  await new Promise((resolve, reject) => {
    link.onClose = reject
    link.onFrame = (frame) => {
      hold(frame)
      if (received.push(payloadOf(frame)) === PIECES) resolve(0)
    }
  })
  link.close(new Error('it has served'))
  expect(Bun.hash(Buffer.concat(received))).toBe(EXPECTED)
  expect(sent.filter(({ length }) => length === 0).length).toBeGreaterThan(PIECES / 2)
})
