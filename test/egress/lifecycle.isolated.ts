import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { readdirSync } from 'node:fs'
import type { Socket } from 'node:net'
import { Sandbox } from 'e2b'
import { MiB } from '../../src/common/limits.ts'
import { A, B, EVERYTHING, Lab, sayAddress } from '../support/egress-lab.ts'
import { startPython } from '../support/guest-python.ts'
import { commandLineOf, isFrozen, recordOf, soleGuest } from '../support/machine-state.ts'
import { until } from '../support/until.ts'

const lab = await Lab.start()
const server = await lab.startServer('--workers', '2', '--lease-seconds', '3')
const rules = { 'a.test': [{ transform: { headers: { 'X-Key': 'kept' } } }] }
const network = { allowOut: ['a.test'], denyOut: [EVERYTHING], rules }
const sandbox = await server.create({ timeoutMs: 3_600_000, network })
await lab.http(sayAddress, 80)
await lab.https('a.test', (request, response) => response.end(request.headers['x-key']), 443)
afterAll(() => server.close().finally(() => lab.close()))

const resume = () => Sandbox.connect(sandbox.sandboxId, server.client)
const curl = async (from: Sandbox, urls: string) =>
  (await from.commands.run(`curl -s -w ' ' ${urls} || :`)).stdout.split(' ').slice(0, -1)

/** Gives an interpreter with `s` open, and the mock's end of that. */
async function connection() {
  const python = await startPython(sandbox)
  const { promise, resolve } = Promise.withResolvers<Socket>()
  await python(`s = dial('a.test', ${await lab.tcp(resolve)}); s.send(b'.')`)
  const far = await promise
  await once(far, 'data')
  return { python, far }
}

test.each<[string, () => Promise<unknown>]>([
  ['a pause', () => sandbox.pause().then(resume)],
  ['a disk-only pause', () => sandbox.pause({ mode: 'filesystem' }).then(resume)],
  ['a move', () => server.move(sandbox).then(() => sandbox)],
  ['a fork', async () => (await sandbox.fork())[0]],
])('the policy and the credentials follow a sandbox through %s', async (_, change) => {
  const after = (await change()) as Sandbox
  expect(await curl(after, `a.test https://a.test ${B} b.test`)).toEqual([A, 'kept', '', ''])
  expect(lab.arrivals).not.toContain(B)
  if (after.sandboxId !== sandbox.sandboxId) await after.kill()
})

test.each([
  ['a move', () => server.move(sandbox)],
  // gVisor cannot save a connection that leads out of it, even if it runs on afterwards.
  ['a snapshot', () => sandbox.createSnapshot()],
])('%s resets outbound connections at both ends, and an address from before it still works', async (_, change) => {
  const { python, far } = await connection()
  const ending = once(far, 'end').catch((error) => error.code)
  const waiting = python('s.recv(1)')
  await change()
  expect([await waiting, await ending]).toEqual([expect.stringMatching(/^reset$|ConnectionAborted/), 'ECONNRESET'])
  expect(await python(`get('${A}', 'a.test')`)).toBe(A)
})

/** Unread, bytes back up into the gateway, from where they could leave although the guest is stopped. */
async function backedUpConnection() {
  const [{ python, far }, guest] = [await connection(), await soleGuest(server, sandbox)]
  far.pause()
  const fill = `
s.settimeout(0.5); sent = 0
try:
    while sent < ${256 * MiB}: sent += s.send(bytes(1 << 16))
except TimeoutError: s.settimeout(60)
sent`
  const sent = Number(await python(fill))
  let received = 0
  const expectHeld = async () => {
    far.on('data', (bytes) => (received += bytes.length)).resume()
    for (let before = -1; before !== received; await Bun.sleep(500)) before = received
    expect(await heldByGateway(guest.guest.processes.bridge.pid)).toBeGreaterThan(0)
    expect(received).toBeLessThan(sent)
  }
  return { python, far, guest, expectHeld, allArrived: () => until(() => received === sent) }
}

async function whileStopped(pid: number, work: () => Promise<unknown>): Promise<void> {
  process.kill(pid, 'SIGSTOP')
  await work().finally(() => process.kill(pid, 'SIGCONT'))
}

test('nothing leaves once the lease has lapsed, and a connection carries on when it is renewed', async () => {
  const { python, far, guest, expectHeld, allArrived } = await backedUpConnection()
  await whileStopped(server.pidOf('control'), async () => {
    await until(() => isFrozen(guest))
    await expectHeld()
    far.write('later')
  })
  await allArrived()
  expect(await python('s.recv(9)')).toBe('later')
})

test('nothing leaves behind a fence', async () => {
  const { guest, expectHeld } = await backedUpConnection()
  const { worker, activation } = await server.execution(sandbox)
  let moved: Promise<unknown> | undefined
  // A stopped runtime cannot be saved, which holds the move just after its fence.
  await whileStopped(guest.guest.processes.runtime.pid, async () => {
    moved = server.move(sandbox)
    await until(() => recordOf(server, worker, sandbox.sandboxId)?.resident?.fencedThrough === activation)
    await until(() => readdirSync('/proc').some((pid) => isSaving(commandLineOf(pid))))
    await expectHeld()
  })
  await moved
})

const isSaving = (command: string) => command.includes(server.dataDir) && command.includes('\0checkpoint\0')

/** Bytes that have reached the gateway's sockets, and that it has not read. */
async function heldByGateway(bridge: number): Promise<number> {
  const rows = (await Bun.file(`/proc/${bridge}/net/tcp`).text()).matchAll(/ 01 \w{8}:(\w{8}) /g)
  return [...rows].reduce((sum, [, unread = '']) => sum + Number.parseInt(unread, 16), 0)
}

test("a worker's death does not pass for the end of a download, and its successor carries new ones", async () => {
  const { python } = await connection()
  process.kill(server.pidOf((await server.execution(sandbox)).worker), 'SIGKILL')
  expect(await python('drain(s)')).toBe('reset')
  expect(await python(`get('a.test')`)).toBe(A)
})

test('a policy changed during a pause holds from the resume', async () => {
  await sandbox.pause()
  await sandbox.updateNetwork({ allowOut: [B], denyOut: [EVERYTHING] })
  expect(await curl(await resume(), `${A} ${B}`)).toEqual(['', B])
})
