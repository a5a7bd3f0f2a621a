import { afterAll, beforeAll, describe, expect, test } from 'bun:test'
import { once } from 'node:events'
import { chmodSync, linkSync, mkdtempSync, renameSync, rmSync } from 'node:fs'
import { createServer, type Socket } from 'node:net'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import type { Sandbox } from 'e2b'
import { CONTROL_UID } from '../../src/channels/cluster-network.ts'
import { SocketFolder } from '../../src/channels/socket-folder.ts'
import { SocketLink } from '../../src/channels/socket-link.ts'
import { limits } from '../../src/common/limits.ts'
import { BRIDGE_SOCKET, BRIDGE_UID_BASE } from '../../src/wire/bridge-calls.ts'
import { encodeFrame, type Frame, FrameParser, FrameType, jsonOf, typeOf } from '../../src/wire/frame.ts'
import { operations } from '../../src/wire/operations.ts'
import { jailIn } from '../../src/worker/machine/bridge-process.ts'
import { expectServed, probe } from '../support/probe.ts'
import { type GuestNote, Server } from '../support/server.ts'
import { connectAs, StandInEdge, type Target } from '../support/stand-in-edge.ts'
import { until } from '../support/until.ts'

const NOBODY = 65_534
/** Second names for the server's sockets, which anyone can reach: what is left to refuse them is the peer check. */
const exposed = mkdtempSync(join(tmpdir(), 'berth-exposed-'))

let server: Server
let edge: StandInEdge
let sandbox: Sandbox
let target: Target
let guest: GuestNote
let pids: number[]

const sockets = () => join(server.dataDir, 'sockets')
const currentPids = () => [server.pidOf('control'), server.pidOf('w1')]

beforeAll(async () => {
  server = await Server.start('--workers', '1')
  edge = new StandInEdge(server)
  sandbox = await server.create()
  target = edge.capture(sandbox)
  guest = server.guests(sandbox)[0] as GuestNote
  pids = currentPids()
  chmodSync(exposed, 0o755)
  for (const name of ['w1.sock', 'control.sock']) linkSync(join(sockets(), name), join(exposed, name))
  linkSync(join(jailIn(guest.folder), BRIDGE_SOCKET), join(exposed, BRIDGE_SOCKET))
})

afterAll(async () => {
  rmSync(exposed, { recursive: true })
  edge[Symbol.dispose]()
  await server.close()
})

const call = (body: unknown) => encodeFrame(FrameType.call, 1, { payload: JSON.stringify(body) })
const AS_CONTROL = call({ role: 'control', edge: { name: 'stand-in', boot: 1 } })
const AS_WORKER = call({ role: 'worker', worker: 'visitor' })
const QUESTION = call({ method: 'anything' })

/** Sends bytes and then a call. Returns the answer to that, or 'closed' if the link ends first. */
function ask(socket: Socket, ...bytes: Buffer[]): Promise<unknown> {
  const link = new SocketLink(socket)
  return new Promise((resolve) => {
    link.onClose = () => resolve('closed')
    link.onFrame = (frame) => typeOf(frame) === FrameType.reply && resolve(jsonOf(frame))
    socket.write(Buffer.concat([...bytes, QUESTION]))
  }).finally(() => socket.destroy())
}

async function expectUnharmed(): Promise<void> {
  await expectServed(await probe(edge, target), sandbox)
  expect(currentPids()).toEqual(pids)
}

const listeners = [
  { name: 'a worker', socket: 'w1.sock', uid: CONTROL_UID, hello: AS_CONTROL, wrongUid: 0, ownRole: AS_WORKER },
  {
    name: 'the control plane',
    socket: 'control.sock',
    uid: 0,
    hello: AS_WORKER,
    wrongUid: CONTROL_UID,
    ownRole: AS_CONTROL,
  },
]

function altered(change: (frame: Frame) => unknown): Frame {
  const frame = call({})
  change(frame)
  return frame
}

describe.each(listeners)('the socket of $name', ({ socket, uid, hello, wrongUid, ownRole }) => {
  const connect = (as = uid) => connectAs(as, exposed, socket)
  const answered = { error: { code: 'unimplemented', message: expect.stringContaining('no call named') } }

  test('answers the one uid that its peers have, and no other', async () => {
    expect(await ask(connect(), hello)).toEqual(answered)
    for (const other of [wrongUid, NOBODY, BRIDGE_UID_BASE + guest.guest.processes.bridge.pid]) {
      expect(await ask(connect(other), hello)).toBe('closed')
    }
    expect(await ask(connect(wrongUid), ownRole)).toBe('closed')
  })

  test('is in a folder that other uids cannot enter', () => {
    expect(() => connectAs(NOBODY, sockets(), socket)).toThrow('EACCES')
  })

  test('closes a link that is malformed, before its greeting or after, and harms nothing else', async () => {
    const malformed = [
      Buffer.from('GET / HTTP/1.1\r\nHost: berth\r\n\r\n'),
      altered((frame) => frame.writeUInt8(200)),
      altered((frame) => frame.writeUInt32LE(limits.framePayload + 1, 4)),
      altered((frame) => frame.writeUInt8(1, frame.length - 1)),
      altered((frame) => frame.writeUInt16LE(999, 2)),
      altered((frame) => frame.writeDoubleLE(-1, 12)),
      encodeFrame(FrameType.call, 1, { payload: '{"method":' }),
    ]
    for (const bytes of malformed) {
      expect(await ask(connect(), bytes)).toBe('closed')
      expect(await ask(connect(), hello, bytes)).toBe('closed')
    }
    expect(await ask(connect())).toBe('closed')
    for (let hangUps = 0; hangUps < 50; hangUps++) connect().destroy()
    await expectUnharmed()
  })

  test('answers a call that makes no sense with a typed error', async () => {
    for (const body of [null, { method: 'constructor' }, { method: 'x'.repeat(limits.framePayload - 20) }]) {
      expect(await ask(connect(), hello, call(body))).toEqual(answered)
    }
    const method = uid === 0 ? 'renew' : 'launch'
    expect(await ask(connect(), hello, call({ method, request: { sandbox: '../..' } }))).toEqual({
      error: { code: 'protocol', message: expect.stringContaining(`invalid ${method} call`) },
    })
  })
})

test("a bridge drops every uid but root's, and keeps its manager", async () => {
  chmodSync(join(exposed, BRIDGE_SOCKET), 0o666)
  for (const uid of [NOBODY, CONTROL_UID, BRIDGE_UID_BASE + guest.guest.processes.bridge.pid]) {
    expect(await ask(connectAs(uid, exposed, BRIDGE_SOCKET), call({ method: 'fence' }))).toBe('closed')
    connectAs(uid, exposed, BRIDGE_SOCKET).destroy()
  }
  await expectUnharmed()
})

test("frames that do not belong on an admitted stream end that stream, and leave the sandbox's others", async () => {
  const bystander = await edge.start(target, 'watch', { path: '/tmp', recursive: false, includeEntry: false })
  const link = await edge.dial('w1')
  const capability = edge.sign(target, 'watch')
  const payload = JSON.stringify({ args: { path: '/tmp' } })
  const heard: Frame[] = []
  link.onFrame = (frame) => heard.push(frame)
  const strays = [{ type: FrameType.sync }, { type: FrameType.refuse }, { type: FrameType.data, offset: 5000 }]
  for (const [index, { type, offset }] of strays.entries()) {
    link.send(encodeFrame(FrameType.open, index + 1, { tag: operations.watch.code, payload, capability }))
    link.send(encodeFrame(type, index + 1, { offset }))
  }
  link.send(encodeFrame(FrameType.open, 9, { tag: operations.watch.code, payload: 'not JSON', capability }))
  await until(() => heard.filter((frame) => typeOf(frame) === FrameType.close).length === 2)
  await expectUnharmed()
  expect(bystander.stream.isAborted).toBe(false)
})

test('the edge sends no payload to a peer that is not the worker named', async () => {
  // A new edge has no link yet.
  process.kill(server.pidOf('control'), 'SIGKILL')
  await until(() => server.pidOf('control') !== pids[0])
  await server.healthy()
  using folder = new SocketFolder(sockets())
  const heard: unknown[] = []
  let hangUps = 0
  await using impostor = createServer((socket) => {
    const parser = new FrameParser((frame) => heard.push(jsonOf(frame)))
    socket.on('data', (bytes: Buffer) => parser.push(bytes)).on('error', () => {})
    socket.on('close', () => hangUps++).write(call({ role: 'worker', worker: 'w2' }))
  })
  await once(impostor.listen(folder.pathOf('impostor.sock')), 'listening')
  chmodSync(folder.pathOf('impostor.sock'), 0o666)
  renameSync(folder.pathOf('impostor.sock'), folder.pathOf('w1.sock'))

  const written = sandbox.files.write('secret', 'for w1 alone')
  await until(() => hangUps >= 3).finally(() => renameSync(join(exposed, 'w1.sock'), folder.pathOf('w1.sock')))
  await written
  expect(heard).toEqual(heard.map(() => ({ role: 'control', edge: expect.anything() })))
  expect(await sandbox.files.read('secret')).toBe('for w1 alone')
})
