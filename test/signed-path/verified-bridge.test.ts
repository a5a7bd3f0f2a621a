import { afterAll, beforeAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import type { Sandbox } from 'e2b'
import { SocketFolder } from '../../src/channels/socket-folder.ts'
import { deny, type Refusal, refresh } from '../../src/identity/verdict.ts'
import { fileIdentity } from '../../src/linux/process-identity.ts'
import { BRIDGE_SOCKET } from '../../src/wire/bridge-calls.ts'
import { channelOf, encodeFrame, FrameType } from '../../src/wire/frame.ts'
import { jailIn } from '../../src/worker/machine/bridge-process.ts'
import type { Processes } from '../../src/worker/machine/verification.ts'
import { BareBridge, identityOf } from '../support/bare-bridge.ts'
import { expectRefused, expectServed, probe } from '../support/probe.ts'
import { type GuestNote, Server } from '../support/server.ts'
import { StandInEdge } from '../support/stand-in-edge.ts'
import { until } from '../support/until.ts'

// A worker reads its notes, and connects to its bridges, when it starts. Each test tampers and then kills it.

let server: Server
let edge: StandInEdge
let sandbox: Sandbox

beforeAll(async () => {
  server = await Server.start('--workers', '1')
  edge = new StandInEdge(server)
  sandbox = await server.create()
  await sandbox.files.write('kept', 'through it all')
})

afterAll(async () => {
  edge[Symbol.dispose]()
  await server.close()
})

const noteOf = (of: Sandbox) =>
  until(() => server.guests(of).length === 1 && server.guests(of)[0]) as Promise<GuestNote>

function record({ folder }: GuestNote, processes: Partial<Processes>): void {
  const path = join(folder, 'guest.json')
  const note = JSON.parse(readFileSync(path, 'utf8'))
  Object.assign(note.guest.processes, processes)
  writeFileSync(path, JSON.stringify(note))
}

/** Starts a real bridge where the sandbox's own listened. */
function plantBridge({ folder }: GuestNote, serves: { sandbox: string; generation: number }) {
  renameSync(jailIn(folder), join(folder, 'displaced'))
  return BareBridge.start(jailIn(folder), serves)
}

/**
 * The control plane repairs a distrusted path at once, by saving the guest and restoring it. Stopping the runtime
 * holds that up, so that the worker can be asked while it holds the very execution that the capability names.
 */
async function expectDistrust(note: GuestNote, verdict: Refusal): Promise<void> {
  const before = edge.capture(sandbox).execution
  const { pid } = note.guest.processes.runtime
  process.kill(pid, 'SIGSTOP')
  let probed: Awaited<ReturnType<typeof probe>>
  try {
    process.kill(server.pidOf('w1'), 'SIGKILL')
    await until(async () => (await server.execution(sandbox)).state === 'saving')
    probed = await probe(edge, edge.capture(sandbox))
  } finally {
    process.kill(pid, 'SIGCONT')
  }
  await until(async () => (await server.execution(sandbox)).state === 'running')
  await expectRefused(probed, verdict, sandbox)
  expect(await sandbox.files.read('kept')).toBe('through it all')
  const repaired = edge.capture(sandbox)
  expect(repaired.execution.generation).toBe(before.generation + 1)
  await expectServed(await probe(edge, repaired), sandbox)
}

test('a restarted worker verifies an untouched bridge, and serves the same generation', async () => {
  const before = edge.capture(sandbox).execution
  process.kill(server.pidOf('w1'), 'SIGKILL')
  await until(async () => {
    const { activation, state } = await server.execution(sandbox)
    return activation > before.activation && state === 'running'
  })
  const adopted = edge.capture(sandbox)
  expect(adopted.execution.generation).toBe(before.generation)
  await expectServed(await probe(edge, adopted), sandbox)
})

test("sends no byte to a foreign listener on the bridge's socket path: Deny", async () => {
  const note = await noteOf(sandbox)
  using jail = new SocketFolder(jailIn(note.folder))
  const heard = { connections: 0, bytes: 0 }
  await using foreigner = createServer((socket) => {
    heard.connections++
    socket.on('data', (bytes) => (heard.bytes += bytes.length)).on('error', () => {})
  })
  rmSync(jail.pathOf(BRIDGE_SOCKET))
  await once(foreigner.listen(jail.pathOf(BRIDGE_SOCKET)), 'listening')
  await expectDistrust(note, deny('bridge'))
  expect(heard).toEqual({ connections: 1, bytes: 0 })
})

test.each([
  ['start time', () => ({ started: identityOf(process.pid).started })],
  ['executable', () => ({ executable: fileIdentity('/bin/sh') })],
])('forwards nothing to a bridge whose %s is not the recorded one: Deny', async (_, change) => {
  const note = await noteOf(sandbox)
  record(note, { bridge: { ...note.guest.processes.bridge, ...change() } })
  await expectDistrust(note, deny('bridge'))
})

test('sends no byte over a transport whose peer is not the runtime process: Deny', async () => {
  const note = await noteOf(sandbox)
  await using planted = await plantBridge(note, edge.capture(sandbox).execution)
  record(note, { bridge: planted.identity })
  await expectDistrust(note, deny('bridge'))
  expect(planted.bytesReceived).toBe(0)
})

test.each([
  ['another sandbox: Deny', { sandbox: 'another' }, deny('sandbox')],
  ['another generation: RefreshRoute', { generation: 99 }, refresh('generation')],
])('sends no byte through a sound bridge that serves %s', async (_, change, verdict) => {
  const note = await noteOf(sandbox)
  await using planted = await plantBridge(note, { ...edge.capture(sandbox).execution, ...change })
  record(note, { bridge: planted.identity, runtime: identityOf(process.pid) })
  await expectDistrust(note, verdict)
  expect(planted.bytesReceived).toBe(0)
})

test('ends a sandbox whose runtime has another start time or executable, and says why', async () => {
  const other = identityOf(process.pid)
  const cases = [
    { change: { started: other.started }, reason: 'has another start time' },
    { change: { executable: other.executable }, reason: 'runs another executable' },
  ]
  const victims = await Promise.all(
    cases.map(async ({ change, reason }) => {
      const victim = await server.create()
      const note = await noteOf(victim)
      record(note, { runtime: { ...note.guest.processes.runtime, ...change } })
      return { victim, reason, target: edge.capture(victim) }
    }),
  )
  process.kill(server.pidOf('w1'), 'SIGKILL')
  for (const { victim, reason, target } of victims) {
    await expect(victim.files.exists('/tmp')).rejects.toThrow(`its runtime process ${reason}`)
    await until(() => server.guests(victim).length === 0)
    await expectRefused(await probe(edge, target), refresh('no_record'))
  }
  expect(await sandbox.files.read('kept')).toBe('through it all')
})

test('ends a sandbox whose agent forges a verdict, says why, and serves its neighbour', async () => {
  const hostile = await server.create()
  const note = await noteOf(hostile)
  await using planted = await plantBridge(note, edge.capture(hostile).execution)
  record(note, { bridge: planted.identity, runtime: identityOf(process.pid) })
  process.kill(server.pidOf('w1'), 'SIGKILL')
  const channel = channelOf(await until(() => planted.received[0]))
  planted.agent.write(encodeFrame(FrameType.refuse, channel, { payload: JSON.stringify(refresh('generation')) }))
  await expect(hostile.files.exists('/tmp')).rejects.toThrow('its agent broke the protocol')
  expect(await sandbox.files.read('kept')).toBe('through it all')
})
