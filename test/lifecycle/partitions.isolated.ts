import { afterAll, afterEach, beforeAll, expect, test } from 'bun:test'
import { networkInterfaces } from 'node:os'
import { basename, dirname } from 'node:path'
import { run } from '../../src/common/run.ts'
import { command, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { isAlive, isFrozen, pathsIn, recordOf, recover, soleGuest, workerIs } from '../support/machine-state.ts'
import { CLUSTER_PORT, NetworkedWorker } from '../support/networked-worker.ts'
import { type GuestNote, Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

if (Object.keys(networkInterfaces()).length > 0) throw new Error('partitions.test.ts runs this in an empty network')

const server = new Server(['--workers', '0', '--lease-seconds', '3', '--cluster-listen', `0.0.0.0:${CLUSTER_PORT}`])
server.env.BERTH_JOIN_TOKEN = 'j'.repeat(32)
const workers = [new NetworkedWorker(server, 1), new NetworkedWorker(server, 2)]
let witness: Witness

/** By the kernel and the worker's own record: it has been activated and not fenced, and it can run. */
function canServe(guest: GuestNote): boolean {
  const [sandbox = '', generation] = basename(guest.folder).split('.')
  const { identity, fencedThrough = 0 } =
    recordOf(server, basename(dirname(dirname(guest.folder))), sandbox)?.resident ?? {}
  const isActive = identity?.generation === Number(generation) && identity.activation > fencedThrough
  return isActive && !isFrozen(guest) && isAlive(guest.guest.processes.runtime.pid)
}

/** How many executions could serve at once, at each look. The newest is read first, so a handover is no overlap. */
const serving = new Set<number>()
const generationOf = ({ folder }: GuestNote) => Number(folder.split('.').at(-1))
const look = () =>
  serving.add(
    server
      .guests()
      .sort((a, b) => generationOf(b) - generationOf(a))
      .filter(canServe).length,
  )
let watcher: Timer

beforeAll(async () => {
  await run(['ip', 'link', 'set', 'lo', 'up'])
  await server.start()
  await Promise.all(workers.map((worker) => worker.join()))
  witness = await Witness.start(await server.create({ timeoutMs: 3_600_000 }))
  watcher = setInterval(look, 10)
})
afterEach(() => {
  expect(Math.max(...serving)).toBe(1)
  serving.clear()
})
afterAll(async () => {
  clearInterval(watcher)
  await witness.sandbox.kill()
  await until(() => pathsIn(server, 'workers/*/executions/*').length === 0).finally(async () => {
    for (const worker of workers) await worker.close()
    await server.close()
  })
})

async function currentWorker(): Promise<NetworkedWorker> {
  const { worker } = await server.execution(witness.sandbox)
  return workers.find(({ name }) => name === worker) as NetworkedWorker
}

type Action = (worker: NetworkedWorker) => unknown
const outages: [string, begin: Action, end: Action][] = [
  ['partitioned', (worker) => worker.setLink('down'), (worker) => worker.setLink('up')],
  ['stopped', (worker) => worker.signal('SIGSTOP'), (worker) => worker.signal('SIGCONT')],
  ['killed', (worker) => worker.kill(), (worker) => worker.start()],
]

test('every stream outlasts moves between workers that are joined over mutual TLS', async () => {
  const { sandbox } = witness
  await withStreamsInFlight(sandbox, () => server.move(sandbox).then(() => server.move(sandbox)))
  await sandbox.commands.run('rm uploaded downloaded')
})

test("a sandbox cannot reach the other worker's listener, though the operator has opened its range", async () => {
  const { sandbox } = witness
  const target = `10.0.${(await currentWorker()) === workers[0] ? 2 : 1}.2:7482`
  await sandbox.commands.run(`! curl -s http://${target}`)
  const decision = await until(async () => (await server.events(sandbox)).find((event) => event.target === target))
  expect(decision).toMatchObject({ verdict: 'denied', reason: "it is one of Berth's own machines" })
})

test.each(outages)('a %s worker freezes its guest, and on its return nothing is lost', async (_, begin, end) => {
  const { sandbox } = witness
  const [worker, guest] = [await currentWorker(), await soleGuest(server, sandbox)]
  const outage = async () => {
    await begin(worker)
    try {
      await workerIs(server, worker.name, 'unreachable')
      await until(() => isFrozen(guest))
      expect((await server.api('POST', `/sandboxes/${sandbox.sandboxId}/connect`, {})).body.message).toContain(
        '/recover',
      )
    } finally {
      await end(worker)
    }
    await witness.step()
  }
  await withStreamsInFlight(sandbox, outage, [command, terminal])
  expect(await soleGuest(server, sandbox)).toEqual(guest)
})

test.each(outages)('a sandbox recovered from a %s worker never runs there again', async (_, begin, end) => {
  const { sandbox } = witness
  const { count } = witness
  const { snapshotId } = await sandbox.createSnapshot()
  await witness.step()
  const [worker, old] = [await currentWorker(), await soleGuest(server, sandbox)]
  const waiting = await sandbox.commands.run('sleep 1000', { background: true, timeoutMs: 0 })
  await begin(worker)
  try {
    // Asked again and again, so that it is granted at the first moment that it can be.
    await until(async () => (await recover(server, sandbox, snapshotId)).status === 200)
    expect(canServe(old)).toBe(false)
    witness.count = count
    await witness.step()
    await expect(waiting.wait()).rejects.toThrow('outcome is unknown')
  } finally {
    await end(worker)
  }
  await workerIs(server, worker.name, 'ready')
  expect((await soleGuest(server, sandbox)).folder).not.toBe(old.folder)
  expect(isAlive(old.guest.processes.runtime.pid)).toBe(false)
  await witness.step()
})

test('a move whose target is cut off in mid-launch leaves the sandbox whole on the other worker', async () => {
  const { sandbox } = witness
  const source = await currentWorker()
  const target = workers.find((worker) => worker !== source) as NetworkedWorker
  const moved = server.move(sandbox).catch(() => {})
  while (pathsIn(server, `workers/${target.name}/executions/*`).length === 0) await Bun.sleep(1)
  await target.setLink('down')
  await moved.finally(() => target.setLink('up'))
  await witness.step()
  await workerIs(server, target.name, 'ready')
  await soleGuest(server, sandbox)
})

test('a worker that is told to stop moves its sandboxes away first', async () => {
  const worker = await currentWorker()
  await withStreamsInFlight(witness.sandbox, async () => expect(await worker.stop()).toBe(0), [command, terminal])
  expect(await currentWorker()).not.toBe(worker)
  await witness.step()
})
