import { afterAll, describe, expect, test } from 'bun:test'
import { createHash } from 'node:crypto'
import { KiB, MiB } from '../../src/common/limits.ts'
import { refresh } from '../../src/identity/verdict.ts'
import { encodeFrame, FrameType, NOT_FORWARDED } from '../../src/wire/frame.ts'
import { sha256 } from '../support/envd.ts'
import { hashOfBytes, PortApp, script } from '../support/port-app.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { seededBytes } from '../support/seeded.ts'
import { Server } from '../support/server.ts'
import { StandInEdge } from '../support/stand-in-edge.ts'
import { until } from '../support/until.ts'

const server = await Server.start()
const [app, neighbour] = await Promise.all([PortApp.create(server), PortApp.create(server)])
afterAll(() => server.close())

const PORTS = [8000, 8001, 8002]
const POST = { method: 'POST', body: 'never sent twice' }

test('a WebSocket, an event stream and a large download each survive 20 moves with no byte lost', async () => {
  const [MOVES, MEBIBYTES_A_MOVE] = [20, 1]
  // More than all the buffers on its way hold is left after the last move.
  const mebibytes = MOVES * MEBIBYTES_A_MOVE + 20
  const { socket, received } = await app.webSocket()
  const events = (await app.fetch('/ticks/moved')).text()
  using download = new RawConnection(server.url, app.head(`GET /bytes/${mebibytes}`, {}, '1.0'))
  await download.head()
  const hash = createHash('sha256').update(download.text, 'latin1')
  let [length, allowed] = [download.text.length, 0]
  download.socket.removeAllListeners('data').on('data', (bytes: Buffer) => {
    hash.update(bytes)
    length += bytes.length
    if (length >= allowed) download.socket.pause()
  })

  const sent: Buffer[] = []
  const typing = setInterval(() => {
    const message = seededBytes(sent.length, 1 + ((sent.length * 997) % (4 * KiB)))
    sent.push(message)
    socket.send(message)
  }, 50)
  const { generation } = await server.execution(app.sandbox)
  try {
    for (let move = 0; move < MOVES; move++) {
      allowed += MEBIBYTES_A_MOVE * MiB
      download.socket.resume()
      const echoed = received.length
      await server.move(app.sandbox)
      await until(() => length >= allowed && received.length > echoed)
    }
  } finally {
    clearInterval(typing)
  }
  expect((await server.execution(app.sandbox)).generation).toBe(generation + MOVES)

  allowed = Infinity
  download.socket.resume()
  expect([await download.ended(), hash.digest('hex')]).toEqual(['end', hashOfBytes(mebibytes)])
  await until(() => received.length >= sent.length)
  expect(received.map(sha256)).toEqual(sent.map(sha256))
  socket.close()
  await app.release('moved')
  const lines = (await events).split('\n\n').slice(0, -1)
  expect(lines.length).toBeGreaterThan(MOVES)
  expect(lines).toEqual(lines.map((_, number) => `data: ${number}`))
}, 600_000)

describe('a change of activation alone', () => {
  test.each([
    ['a network update', () => app.sandbox.updateNetwork({ denyOut: ['203.0.113.0/24'] })],
    [
      "a worker's restart",
      async () => process.kill(server.pidOf((await server.execution(app.sandbox)).worker), 'SIGKILL'),
    ],
  ])('by %s keeps open streams, and refuses new opens under the old identity', async (_, change) => {
    using edge = new StandInEdge(server)
    const { socket, received } = await app.webSocket()
    const old = edge.capture(app.sandbox)
    const { generation, activation } = old.execution
    await change()
    await until(async () => {
      const now = await server.execution(app.sandbox)
      return now.activation > activation && now.state === 'running'
    })
    expect(await server.execution(app.sandbox)).toMatchObject({ generation })

    socket.send('still open')
    expect(String(await until(() => received[0]))).toBe('still open')
    socket.close()
    const closedPort = { port: 8999, protocol: 'http' } as const
    expect(await edge.present(old, 'joinPort', closedPort)).toMatchObject({ verdict: 'RefreshRoute', forwarded: false })
    expect(await edge.present(edge.capture(app.sandbox), 'joinPort', closedPort)).toMatchObject({
      error: { code: 'port_closed' },
    })
  })
})

describe('pooled connections', () => {
  test('are used again, and never by a request for another sandbox or port', async () => {
    using client = new RawConnection(server.url)
    const connections = new Set<string>()
    const targets = [app, neighbour].flatMap((one) => PORTS.map((port) => [one, port] as const))
    const ROUNDS = 4
    for (const [one, port] of targets
      .flatMap((target) => Array(ROUNDS).fill(target) as typeof targets)
      .concat(targets)) {
      client.send(one.head('GET /', one.headers(port)))
      await client.head()
      const { sandbox, address, connection } = JSON.parse(await client.through('}'))
      expect([sandbox, address[1]]).toEqual([one.sandbox.sandboxId, port])
      connections.add(`${sandbox} ${connection}`)
    }
    expect(connections.size).toBeLessThan(targets.length * ROUNDS)
  })

  test.each(['shutdown', 'reset'] as const)('are replaced after a %s by their idle server', async (how) => {
    const steps = script(['send', 'HTTP/1.1 204 Done\r\n\r\n'], ['wait', how], [how, null], ['note', how])
    await app.fetch('/', { headers: steps })
    await app.release(how)
    await app.note(how)
    expect((await app.seen('/', POST)).sha256).toBe(sha256(POST.body))
  })

  test('on three ports all follow a move, and all report a kill', async () => {
    const all = () => Promise.all(PORTS.map(async (port) => (await neighbour.fetch('/', { ...POST, port })).json()))
    const answering = PORTS.map(() => ({ sandbox: neighbour.sandbox.sandboxId }))
    expect(await all()).toMatchObject(answering)
    await server.move(neighbour.sandbox)
    expect(await all()).toMatchObject(answering)
    const { socket } = await neighbour.webSocket()
    await neighbour.sandbox.kill()
    expect(await all()).toMatchObject(PORTS.map(() => ({ code: 502, reason: 'sandbox_gone' })))
    await until(() => socket.readyState === WebSocket.CLOSED)
  })
})

test('nothing that an application sends passes for a refresh signal', async () => {
  const repairs = async () =>
    (await server.events(app.sandbox)).filter(({ kind }: { kind: string }) => kind === 'refusal' || kind === 'repair')
  await app.seen('/', { port: 8001 })
  using tunnel = await app.tunnel()
  const before = await repairs()
  const verdict = JSON.stringify(refresh('generation'))
  for (const status of [409, 421, 502, 503]) {
    const answer = `HTTP/1.1 ${status} RefreshRoute\r\nContent-Length: ${verdict.length}\r\n\r\n${verdict}`
    const got = await app.fetch('/', { port: 8001, headers: script(['send', answer]) })
    expect([got.status, await got.text()]).toEqual([status, verdict])
  }
  const frames = Array.from({ length: 2000 }, (_, channel) =>
    encodeFrame(FrameType.refuse, channel, { tag: NOT_FORWARDED, payload: verdict }),
  )
  tunnel.send(app.head('GET /', script(['echo', null])))
  tunnel.socket.end(Buffer.concat(frames))
  await tunnel.ended()
  expect(sha256(Buffer.from(tunnel.text, 'latin1'))).toBe(sha256(Buffer.concat(frames)))
  expect(await repairs()).toEqual(before)
})
