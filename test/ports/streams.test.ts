import { afterAll, describe, expect, test } from 'bun:test'
import { limits, MiB } from '../../src/common/limits.ts'
import { agentDescriptors, sh, sha256 } from '../support/envd.ts'
import { PortApp, type Step, script } from '../support/port-app.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { seededBytes } from '../support/seeded.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
const app = await PortApp.create(server)
afterAll(() => server.close())

const UPGRADE = { connection: 'Upgrade', upgrade: 'websocket' }
const SWITCHED = 'HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n'
const connect = (first: string) => new RawConnection(server.url, first)
const upgrading = (...steps: Step[]) => app.head('GET /', { ...UPGRADE, ...script(...steps) })

describe('upgrades', () => {
  test('a WebSocket echoes small and large messages, and closes with its code', async () => {
    const { socket, received } = await app.webSocket()
    for (const [index, message] of [Buffer.from('hello'), seededBytes('socket', 2 * MiB)].entries()) {
      socket.send(message)
      expect(sha256(await until(() => received[index]))).toBe(sha256(message))
    }
    const closed = new Promise((resolve) => (socket.onclose = resolve))
    socket.close(4321, 'done')
    expect(await closed).toMatchObject({ code: 4321, wasClean: true })
  })

  test('the handshake, and bytes sent with either half of it, are not altered', async () => {
    const answer =
      'HTTP/1.1 101 Go On\r\nupGrade: websocket\r\nconnection: upgrade\r\nX: 1\r\nX: 2\r\n\r\nserver first '
    using client = connect(`${upgrading(['send', answer], ['echo', null])}client first \x00\xff`)
    expect(await client.through('\xff')).toBe(`${answer}client first \x00\xff`)
  })

  test("a server's refusal is passed on, and what the client sent after its request is not", async () => {
    const refusal = 'HTTP/1.1 426 Not So\r\nContent-Length: 2\r\n\r\nno'
    const request = upgrading(['send', refusal], ['drain', 'refused']) + app.head('GET /', { 'x-secret': 'mine' })
    expect(await RawConnection.exchange(server.url, request)).toBe(
      refusal.replace('\r\n\r\n', '\r\nConnection: close\r\n\r\n'),
    )
    expect(await app.note('refused', 'open')).not.toContain('mine')
  })

  test('an upgrade to a closed port, with a body, or with an ambiguous answer gets a plain refusal', async () => {
    const exchange = (request: string) => RawConnection.exchange(server.url, request)
    expect(await exchange(app.head('GET /', { ...UPGRADE, ...app.headers(8999) }))).toMatch(
      /^\S+ 502 .*port is not open/s,
    )
    expect(await exchange(`${app.head('POST /', { ...UPGRADE, 'content-length': 1 })}x`)).toMatch(/^\S+ 400 /)
    const coded = 'HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n'
    for (const answer of [coded, 'HTTP/1.1 101 To What\r\n\r\n'])
      expect(await exchange(upgrading(['send', answer], ['close', null]))).toMatch(/^\S+ 502 /)
  })
})

describe('the tunnel', () => {
  async function tunnelPlaying(...steps: Step[]): Promise<RawConnection> {
    const tunnel = await app.tunnel()
    tunnel.send(app.head('GET /', script(...steps)))
    return tunnel
  }

  test('carries any bytes both ways, to the last one', async () => {
    const bytes = seededBytes('tunnel', 6 * MiB)
    using tunnel = await tunnelPlaying(['echo', null])
    tunnel.socket.end(bytes)
    expect(await tunnel.ended()).toBe('end')
    expect(sha256(Buffer.from(tunnel.text, 'latin1'))).toBe(sha256(bytes))
  })

  test('lets the server answer after the client has ended', async () => {
    using tunnel = await tunnelPlaying(['drain', 'client-first'], ['send', 'heard'], ['close', null])
    tunnel.socket.end('said')
    expect([await tunnel.ended(), tunnel.text, await app.note('client-first')]).toEqual([
      'end',
      'heard',
      'ended after said',
    ])
  })

  test('lets the client send after the server has ended', async () => {
    using tunnel = await tunnelPlaying(['send', 'all'], ['shutdown', null], ['drain', 'server-first'])
    expect([await tunnel.ended(), tunnel.text]).toEqual(['end', 'all'])
    const late = 'x'.repeat(3 * MiB)
    tunnel.socket.end(late)
    expect(sha256(await app.note('server-first', 'open'))).toBe(sha256(`ended after ${late}`))
  })

  test('passes a reset on as a reset, from either side', async () => {
    using reset = await tunnelPlaying(['reset', null])
    expect(await reset.ended()).toBe('reset')
    using resetting = await tunnelPlaying(['drain', 'resetting'])
    await app.note('resetting')
    resetting.socket.resetAndDestroy()
    expect(await app.note('resetting', 'open')).toBe('reset')
  })

  test('tells a client that goes on sending when the server has gone', async () => {
    using tunnel = await tunnelPlaying(['send', 'bye'], ['close', null])
    expect([await tunnel.ended(), tunnel.text]).toEqual(['end', 'bye'])
    await until(() => {
      tunnel.send('anyone there?')
      return tunnel.socket.destroyed
    })
  })

  test("opens only for a key of the sandbox's tenant, and to a port that is open", async () => {
    const stranger = (await server.api('POST', '/berth/v1/keys', { tenant: 'stranger' })).body.key
    const token = server.headersFor(app.sandbox)['x-access-token']
    const requests = [
      ...['', token, stranger].map((key) => app.tunnelHead(8000, key)),
      ...[8999, 0, 'ssh'].map((port) => app.tunnelHead(port)),
    ]
    const answers = await Promise.all(requests.map((request) => RawConnection.exchange(server.url, request)))
    expect(answers.map((answer) => Number(answer.split(' ')[1]))).toEqual([401, 401, 404, 502, 400, 400])
  })
})

describe('a client that disconnects leaves no connection behind', () => {
  const EVENTS = 'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n'
  test.each([
    ['waiting', {}, ''],
    ['reading', {}, EVENTS],
    ['uploading', { 'content-length': 1000 }, ''],
    ['upgrading', UPGRADE, ''],
    ['refused', UPGRADE, EVENTS],
    ['upgraded', UPGRADE, SWITCHED],
  ])('while %s', async (name, headers, answer) => {
    using client = connect(app.head('GET /', { ...headers, ...script(['send', answer], ['drain', `gone-${name}`]) }))
    await app.note(`gone-${name}`)
    if (answer) await client.head()
    client.socket.destroy()
    expect(await app.note(`gone-${name}`, 'open')).toMatch(/^(reset|ended after )$/)
  })

  test('nor do clients that leave at once, a server that stays after its last answer, or an idle pool', async () => {
    const quiet = await PortApp.create(server)
    const before = await agentDescriptors(quiet.sandbox)
    for (const headers of [{}, UPGRADE]) {
      for (let count = 0; count < 10; count++) {
        const { socket } = connect('')
        socket.end(quiet.head('GET /', { ...headers, ...script(['wait', 'never']) }), () => socket.destroy())
      }
    }
    const last = script(
      ['send', 'HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n'],
      ['wait', 'never'],
    )
    expect((await quiet.fetch('/', { headers: last })).status).toBe(200)
    await quiet.seen('/')
    await until(async () => (await agentDescriptors(quiet.sandbox)) <= before)
  })
})

describe('bounds', () => {
  test('a reader that stalls holds its server back, and no one else', async () => {
    using stalled = connect(
      app.head('GET /', script(['send', 'HTTP/1.1 200 OK\r\n\r\n'], ['fill', 48 * MiB], ['note', 'sent'])),
    )
    await stalled.head()
    stalled.socket.pause()
    // Unchecked, the stalled answer would have passed in the time that this larger one takes.
    const steps = script(['send', 'HTTP/1.1 200 OK\r\n\r\n'], ['fill', 64 * MiB], ['close', null])
    expect((await (await app.fetch('/', { headers: steps })).bytes()).length).toBe(64 * MiB)
    expect(await (await app.fetch('/note/sent')).text()).toBe('')
  })

  test("visitors can hold only so many connections, and the owner's commands still work", async () => {
    const sandbox = await server.create()
    const hoard =
      'import socket; s = socket.create_server(("", 8000), backlog=4096); print(flush=True); [s.accept() for _ in iter(int, 1)]'
    await sh(sandbox, `{ python3 -Sc '${hoard}' & } | head -1`)
    const [crowded, before] = [new PortApp(server, sandbox), await agentDescriptors(sandbox)]
    const visitors: RawConnection[] = []
    try {
      // In batches that fit the edge's queue of connections to accept.
      while (visitors.length < limits.portConnections + 100) {
        const batch = Array.from({ length: 100 }, () => connect(crowded.head('GET /')))
        await Promise.all(batch.map(({ socket }) => new Promise((connected) => socket.once('connect', connected))))
        visitors.push(...batch)
      }
      const refused = () => visitors.filter(({ text }) => text.startsWith('HTTP/1.1 429 ')).length
      await until(() => refused() >= visitors.length - limits.portConnections)
      expect(await sh(sandbox, 'echo still mine')).toBe('still mine')
      expect(visitors.filter(({ text }) => !text)).toHaveLength(limits.portConnections)
    } finally {
      for (const { socket } of visitors) socket.destroy()
    }
    await until(async () => (await sandbox.files.list('/proc/1/fd').catch(() => undefined))?.length === before)
  })
})
