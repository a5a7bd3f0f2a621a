import { describe, expect, test } from 'bun:test'
import { Duplex, PassThrough } from 'node:stream'
import { buffer } from 'node:stream/consumers'
import { connect } from 'node:tls'
import { decode, encode } from 'dns-packet'
import fc from 'fast-check'
import { claimIn } from '../../src/bridge/gateway/claimed-name.ts'
import { answerQuery } from '../../src/bridge/gateway/names.ts'
import { MarkedStream } from '../../src/channels/marked-stream.ts'
import { bestMatch, toHostName } from '../../src/wire/egress.ts'
import { holds } from '../support/property.ts'

const hostName = fc
  .array(fc.stringMatching(/^[a-z][a-z0-9]{0,12}$/), { minLength: 1, maxLength: 4 })
  .map((labels) => labels.join('.'))
const bytes = (maxLength: number) => fc.uint8Array({ maxLength, size: 'max' }).map((array) => Buffer.from(array))
const damage = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { maxLength: 6 })

function damaged(good: Buffer, changes: [number, number][]): Buffer {
  const copy = Buffer.from(good)
  for (const [at, value] of changes) copy[at % copy.length] = value
  return copy
}

const pieces = (whole: Buffer, size: number) =>
  Array.from({ length: Math.ceil(whole.length / size) }, (_, n) => whole.subarray(n * size, (n + 1) * size))

describe('claimIn', () => {
  const helloFor = (servername: string) =>
    new Promise<Buffer>((resolve) => {
      const socket = new Duplex({ read() {}, write: (hello) => resolve(Buffer.from(hello)) })
      connect({ socket, servername, host: '198.51.100.1' }).on('error', () => {})
    })

  test('finds the name in a real ClientHello, in records of any size, and waits for all of it', () =>
    holds(
      fc.asyncProperty(hostName, fc.integer({ min: 1, max: 2000 }), fc.nat(), async (name, size, cut) => {
        const records = pieces((await helloFor(name)).subarray(5), size).map((part) =>
          Buffer.of(0x16, 3, 1, part.length >> 8, part.length & 0xff, ...part),
        )
        const hello = Buffer.concat(records)
        expect(claimIn(hello)).toEqual({ name, isTls: true })
        expect(claimIn(hello.subarray(0, cut % hello.length))).toBeUndefined()
      }),
      60,
    ))

  test('finds no name in a ClientHello that has none', async () => {
    expect(claimIn(await helloFor(''))).toEqual({ name: undefined, isTls: true })
  })

  test('finds the Host of a request, and waits for all of its head', () =>
    holds(
      fc.property(hostName, fc.constantFrom('', ':8080'), fc.nat(), (name, port, cut) => {
        const head = Buffer.from(`GET /x HTTP/1.1\r\nX-Host: no\r\nhOsT:\t${name.toUpperCase()}${port}\r\n\r\n`)
        expect(claimIn(Buffer.concat([head, Buffer.from('\r\nHost: body')]))).toEqual({ name, isTls: false })
        expect(claimIn(head.subarray(0, cut % head.length))).toBeUndefined()
      }),
    ))

  test('reads a request with bare line feeds, as servers do', () => {
    expect(claimIn(Buffer.from('GET / HTTP/1.0\nHost: a.test\n\n'))).toEqual({ name: 'a.test', isTls: false })
  })

  test('makes nothing but a well-formed name of garbage', async () => {
    const hello = await helloFor('a.test')
    const garbage = fc.oneof(
      bytes(300),
      damage.map((changes) => Buffer.concat([damaged(hello.subarray(0, 200), changes), hello.subarray(200)])),
    )
    holds(
      fc.property(garbage, (input) => {
        const name = claimIn(input)?.name
        expect(name).toBe(name && toHostName(name))
      }),
      3000,
    )
  })
})

describe('answerQuery', () => {
  const query = (name: string, type: 'A' | 'AAAA' | 'TXT' = 'A', id = 1) =>
    encode({ id, type: 'query', questions: [{ name, type }] })
  const answerTo = async (...args: Parameters<typeof answerQuery>) =>
    decode((await answerQuery(...args)) ?? Buffer.of())

  test('answers the question that was asked, with the addresses found', () =>
    holds(
      fc.asyncProperty(hostName, fc.nat(0xffff), fc.array(fc.ipV4(), { minLength: 1 }), async (name, id, found) => {
        const asked = name.toUpperCase()
        const answer = await answerTo(query(asked, 'A', id), async (wanted) => (wanted === name ? found : []))
        const answers = found.slice(0, 8).map((data) => ({ name: asked, data }))
        expect(answer).toMatchObject({ id, rcode: 'NOERROR', questions: [{ name: asked }], answers })
      }),
    ))

  test.each([
    ['an unknown name', 'A', async () => [], 'NXDOMAIN'],
    ['a failed look-up', 'A', () => Promise.reject(new Error('down')), 'SERVFAIL'],
    ['an IPv6 address', 'AAAA', async () => ['198.51.100.1'], 'NOERROR'],
    ['another kind of record', 'TXT', async () => ['198.51.100.1'], 'NOTIMP'],
  ] as const)('tells %s apart', async (_, type, lookUp, rcode) => {
    expect(await answerTo(query('a.test', type), lookUp)).toMatchObject({ rcode, answers: [] })
  })

  test('passes on nothing of garbage but a well-formed name', () =>
    holds(
      fc.asyncProperty(
        fc.oneof(
          bytes(60),
          damage.map((changes) => damaged(query('www.a.test'), changes)),
        ),
        async (input) => {
          const names: string[] = []
          await answerQuery(input, async (name) => (names.push(name) ? ['198.51.100.1'] : []))
          expect(names.map(toHostName)).toEqual(names)
        },
      ),
      3000,
    ))
})

describe('names', () => {
  test('have one spelling', () =>
    holds(fc.property(hostName, (name) => expect(toHostName(`${name.toUpperCase()}.`)).toBe(name))))

  test('are never an address, a pattern or more than a name', () => {
    const withIntruder = fc.tuple(hostName, fc.constantFrom(...'*/:@ \n\0%', '..'), hostName).map((it) => it.join(''))
    const others = fc.oneof(fc.ipV4Extended(), fc.ipV6(), withIntruder, fc.constantFrom('', 'a'.repeat(64), 'a\n'))
    holds(fc.property(others, (text) => expect(toHostName(text)).toBeUndefined()))
  })

  test('match exactly, or else by the nearest wildcard above them', () => {
    const name = fc.array(fc.constantFrom('a', 'b', 'ab'), { minLength: 1, maxLength: 3 }).map((it) => it.join('.'))
    const pattern = fc.tuple(fc.constantFrom('', '*.'), name).map((parts) => parts.join(''))
    holds(
      fc.property(fc.array(pattern), name, (patterns, host) => {
        const inOrder = host.split('.').map((_, n, labels) => (n === 0 ? host : `*.${labels.slice(n).join('.')}`))
        expect(bestMatch(patterns, host)).toBe(inOrder.find((each) => patterns.includes(each)))
      }),
    )
  })
})

test('a marked stream gives back what was written in any split, and ends in order only if all of it came', () =>
  holds(
    fc.asyncProperty(fc.array(bytes(40)), fc.integer({ min: 1, max: 50 }), fc.nat(), async (writes, size, cut) => {
      const sent: Buffer[] = []
      const sink = (write: (piece: Buffer) => unknown) =>
        new Duplex({ read() {}, write: (piece, _, done) => done(void write(piece)) })
      const sender = new MarkedStream(sink((piece) => sent.push(piece)))
      for (const piece of writes) sender.write(piece)
      await new Promise((resolve) => sender.end(resolve))

      const wire = Buffer.concat(sent)
      const socket = sink(() => {})
      const received = buffer(new MarkedStream(socket).pipe(new PassThrough()))
      for (const piece of pieces(wire, size)) await new Promise((next) => setImmediate(next, socket.push(piece)))
      expect(await received).toEqual(Buffer.concat(writes))

      const cutShort = new MarkedStream(new PassThrough().end(wire.subarray(0, cut % wire.length)))
      expect(await buffer(cutShort).catch(String)).toContain('was cut')
    }),
    200,
  ))
