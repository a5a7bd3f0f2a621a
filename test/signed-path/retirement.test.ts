import { afterAll, beforeAll, expect, test } from 'bun:test'
import type { Sandbox } from 'e2b'
import { type RefreshReason, refresh } from '../../src/identity/verdict.ts'
import { workerCalls } from '../../src/wire/cluster-calls.ts'
import { client } from '../../src/wire/contract.ts'
import { Rpc } from '../../src/wire/rpc.ts'
import { expectRefused, expectServed, probe } from '../support/probe.ts'
import { Server } from '../support/server.ts'
import { StandInEdge, type Target } from '../support/stand-in-edge.ts'
import { until } from '../support/until.ts'

let server: Server
let edge: StandInEdge
let sandbox: Sandbox

beforeAll(async () => {
  server = await Server.start()
  edge = new StandInEdge(server)
  sandbox = await server.create()
})

afterAll(async () => {
  edge[Symbol.dispose]()
  await server.close()
})

/** Selects the sandbox's execution, with a capability that is shown to work and outlasts the test. */
async function select(of = sandbox) {
  const target = edge.capture(of)
  const capability = edge.sign(target, 'makeDirectory')
  await expectServed(await probe(edge, target, { capability }), of)
  const { worker } = target.execution.placement
  const expectStale = async (reason: RefreshReason, at: string = worker) =>
    expectRefused(await probe(edge, target, { capability, worker: at }), refresh(reason), sandbox)
  return { target, worker, expectStale }
}

/** Returns once the new worker process has its keys, and so gives verdicts. */
async function restart(worker: string, target: Target): Promise<void> {
  const pid = server.pidOf(worker)
  process.kill(pid, 'SIGKILL')
  await until(async () => {
    if (server.pidOf(worker) === pid) return false
    const outcome = await edge.present(target, 'ping', {}, { capability: 'none' }).catch(() => undefined)
    return outcome?.verdict === 'Deny'
  })
}

test("refuses an execution's capability at both workers once the sandbox has moved", async () => {
  const old = await select()
  const { worker } = await server.move(sandbox)
  await until(() => server.guests(sandbox).length === 1)
  await old.expectStale('no_record')
  await old.expectStale('generation', worker)
})

test('refuses a capability for one generation once the next is installed, also after a restart', async () => {
  const old = await select()
  await server.move(sandbox)
  await server.move(sandbox, old.worker)
  await old.expectStale('generation')
  await restart(old.worker, old.target)
  await old.expectStale('generation')
})

test("refuses the last boot's capability, and the last activation's, though the guest is the same", async () => {
  const old = await select()
  await restart(old.worker, old.target)
  await sandbox.files.exists('/')
  const { execution, history } = (await select()).target
  expect(execution.generation).toBe(old.target.execution.generation)
  await old.expectStale('boot')
  const lastActivation = { ...execution, activation: old.target.execution.activation }
  await expectRefused(await probe(edge, { execution: lastActivation, history }), refresh('activation'), sandbox)
})

test('ends an open stream with RefreshRoute when its execution is fenced', async () => {
  const { target } = await select()
  const watch = await edge.start(target, 'watch', { path: '/tmp', recursive: false, includeEntry: false })
  await until(() => !watch.stream.isSilent)
  await server.move(sandbox)
  expect(await watch.outcome).toEqual({ ...refresh('fenced'), forwarded: true })
})

test('never serves or launches a retired generation again, also after a restart', async () => {
  const doomed = await server.create()
  const old = await select(doomed)
  const { sandbox: id, generation } = old.target.execution
  await doomed.kill()
  await old.expectStale('no_record')
  await restart(old.worker, old.target)
  await old.expectStale('no_record')

  const link = await edge.dial(old.worker)
  const rpc = new Rpc(link)
  link.onFrame = (frame) => rpc.receive(frame)
  const bootOf = async () =>
    (await server.api('GET', '/berth/v1/workers')).body.find(({ id }: { id: string }) => id === old.worker).boot
  const launch = client(workerCalls, rpc.call).launch({
    ...{ sandbox: id, generation, boot: await bootOf(), image: '0'.repeat(64) },
    resources: { cpus: 1, memoryMiB: 256, diskMiB: 16 },
  })
  await expect(launch).rejects.toThrow(`generation ${generation} has been superseded`)
})
