import { afterAll, expect, test } from 'bun:test'
import { Sandbox } from 'e2b'
import pg from 'pg'
import { HOUR } from '../../src/common/limits.ts'
import { command, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { pathsIn, soleGuest, workerIs } from '../support/machine-state.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'
import { DirectCluster } from './support/direct.ts'

// Clients stay with the first replica, and it is the second that fails.

const cluster = await DirectCluster.start('--lease-seconds', '9')
const [first, second] = [cluster.via(1), cluster.via(2)]
const witness = await Witness.start(await first.create({ timeoutMs: HOUR }))
const { sandbox } = witness
afterAll(() => cluster.close(/another replica has taken the name/))

const rowOf = async (id = sandbox.sandboxId) => (await cluster.sql('SELECT * FROM sandboxes WHERE id = $1', id))[0]
const reaches = (phase: string, id?: string) => until(async () => (await rowOf(id)).phase === phase)
const stopped = (pid: number) =>
  process.kill(pid, 'SIGSTOP') && { [Symbol.dispose]: () => process.kill(pid, 'SIGCONT') }

/** Starts a call through the second replica, and does `harm` to that replica while the guest's save is held up. */
async function inMidSave(call: () => Promise<unknown>, harm: () => unknown): Promise<{ outcome: Promise<unknown> }> {
  using _ = stopped((await soleGuest(first, sandbox)).guest.processes.runtime.pid)
  const outcome = call().catch((error) => error)
  await reaches('saving')
  expect((await rowOf()).owner).toStartWith('c2 ')
  await harm()
  return { outcome }
}

test('a token from one replica works at the other, and a stream at one outlasts moves asked of the other', async () => {
  const there = await Sandbox.connect(sandbox.sandboxId, second.client)
  expect(second.headersFor(there)).toEqual(first.headersFor(sandbox))
  await withStreamsInFlight(sandbox, async () => {
    for (const _ of [1, 2]) await second.move(sandbox)
  })
  await witness.step()
})

test('calls at both replicas take turns, and none fails or takes an operation from a live owner', async () => {
  const { generation } = await first.execution(sandbox)
  const connect = (via: typeof first) => Sandbox.connect(sandbox.sandboxId, { ...via.client, timeoutMs: 2 * HOUR })
  await Promise.all([first, second, first, second].flatMap((via) => [via.move(sandbox), connect(via)]))
  expect((await first.execution(sandbox)).generation).toBe(generation + 4)
  await witness.step()
})

test('one idempotency key at both replicas at once makes one sandbox', async () => {
  const create = async ({ url, key }: typeof first) => {
    const headers = { 'x-api-key': key, 'idempotency-key': 'once' }
    return (await (await fetch(`${url}/sandboxes`, { method: 'POST', headers, body: '{"templateID":"base"}' })).json())
      .sandboxID
  }
  const ids = new Set(await Promise.all([first, second, first, second].map(create)))
  expect([...ids]).toEqual([expect.any(String)])
  expect(await Sandbox.kill([...ids][0], first.client)).toBe(true)
})

test('a replica killed in the middle of a pause: another finishes it', async () => {
  await inMidSave(
    () => Sandbox.pause(sandbox.sandboxId, second.client),
    () => cluster.kill('c2'),
  )
  await reaches('paused')
  expect((await rowOf()).owner).toStartWith('c1 ')
  await sandbox.connect({ timeoutMs: HOUR })
  await witness.step()
  await cluster.startReplica(2)
})

test('a replica killed in the middle of a move: another finishes it, and streams only stall', async () => {
  const before = await first.execution(sandbox)
  const move = async () => {
    await inMidSave(
      () => second.move(sandbox),
      () => cluster.kill('c2'),
    )
    await reaches('running')
  }
  await withStreamsInFlight(sandbox, move, [command, terminal])
  const after = await first.execution(sandbox)
  expect([after.generation, after.worker === before.worker]).toEqual([before.generation + 1, false])
  await witness.step()
  await cluster.startReplica(2)
})

test('a replica killed in the middle of a create: another finishes it, and a retry gets that sandbox', async () => {
  const create = ({ url, key }: typeof first) =>
    fetch(`${url}/sandboxes`, {
      method: 'POST',
      headers: { 'x-api-key': key, 'idempotency-key': 'killed' },
      body: '{"templateID":"base"}',
    })
  let id: string
  {
    using _w1 = stopped(cluster.pidOf('w1'))
    using _w2 = stopped(cluster.pidOf('w2'))
    create(second).catch(() => {})
    id = (await until(async () => (await cluster.sql("SELECT id FROM sandboxes WHERE phase = 'starting'"))[0])).id
    await cluster.kill('c2')
  }
  await reaches('running', id)
  expect((await (await create(first)).json()).sandboxID).toBe(id)
  const created = await Sandbox.connect(id, first.client)
  expect((await created.commands.run('echo made')).stdout).toBe('made\n')
  await created.kill()
  await cluster.startReplica(2)
})

test('a replica that only hung is fenced: it wakes to find its move done, and changes nothing', async () => {
  const pid = cluster.pidOf('c2')
  const { generation } = await first.execution(sandbox)
  const { outcome } = await inMidSave(
    () => second.move(sandbox),
    () => process.kill(pid, 'SIGSTOP'),
  )
  await reaches('running').finally(() => process.kill(pid, 'SIGCONT'))
  const { epoch } = await rowOf()
  expect(String(await outcome)).toContain('503: another operation on the sandbox came first')
  expect([(await rowOf()).epoch, (await first.execution(sandbox)).generation]).toEqual([epoch, generation + 1])
  await witness.step()
})

test('a handoff of an unchanged resident keeps its route, capabilities and streams', async () => {
  const before = await first.execution(sandbox)
  const refusals = async () => (await first.events(sandbox)).filter(({ kind }) => kind === 'refusal').length
  const handOff = async () => {
    const refused = await refusals()
    // As a replica leaves it that dies between the worker's answer and its own last commit.
    const activating = `state_json = replace(state_json, '{"name":"running"}', '{"name":"activating","keepStreams":true}')`
    await cluster.sql(
      `UPDATE sandboxes SET phase = 'activating', owner = 'gone 1', ${activating} WHERE id = $1`,
      sandbox.sandboxId,
    )
    await reaches('running')
    expect([await first.execution(sandbox), await refusals()]).toEqual([before, refused])
  }
  await withStreamsInFlight(sandbox, handOff, [command, terminal])
})

test('while PostgreSQL is down, calls that need it get a retryable error that names it, and nothing is lost', async () => {
  const outage = async () => {
    await cluster.postgres.stop()
    const { status, headers, body } = await first.api('POST', '/sandboxes', { templateID: 'base' })
    expect([status, headers.get('retry-after')]).toEqual([503, '1'])
    expect(body.message).toContain('cannot reach PostgreSQL at 127.0.0.1:5432')
    // Past the lease, so that the guest freezes too.
    for (const port of [7401, 7301, 7302])
      await until(async () => (await fetch(`http://127.0.0.1:${port}/health`)).status === 503)
    await cluster.postgres.resume()
    await witness.step()
  }
  await withStreamsInFlight(sandbox, outage, [command, terminal])
  for (const name of ['w1', 'w2']) await workerIs(first, name, 'ready')
  await second.move(sandbox)
  await witness.step()
})

test('a replica that is told to stop leaves sandboxes running, and a namesake displaces one for good', async () => {
  const before = await first.execution(sandbox)
  const namesake = cluster.launchReplica(3, { name: 'c2' })
  expect(await cluster.running.get('c2').exit).toBe(1)
  await namesake.prints('is serving')
  expect(await cluster.stop('c3')).toBe(0)
  expect(await first.execution(sandbox)).toEqual(before)
  await cluster.startReplica(2)
})

test('a replica that is told to stop answers the calls that it has begun', async () => {
  const locker = new pg.Client(cluster.databaseUrl)
  await locker.connect()
  await locker.query('BEGIN; LOCK TABLE secrets')
  const listed = second.api('GET', '/secrets')
  await until(async () => (await cluster.sql('SELECT 1 FROM pg_locks WHERE NOT granted')).length > 0)
  const exit = cluster.stop('c2')
  const isHealthy = () =>
    fetch('http://127.0.0.1:7402/health').then(
      ({ ok }) => ok,
      () => false,
    )
  await until(async () => !(await isHealthy()))
  await locker.end()
  expect([(await listed).status, await exit]).toEqual([200, 0])
  await cluster.startReplica(2)
})

test('snapshots that take one name at both replicas at once all succeed, and one has the name', async () => {
  const ids: string[] = []
  for (const via of [first, second]) {
    const paused = await via.create()
    await paused.pause()
    ids.push(paused.sandboxId)
  }
  for (let round = 0; round < 10; round++) {
    const take = (id: string, index: number) =>
      cluster.via(1 + index).api('POST', `/sandboxes/${id}/snapshots`, { name: 'same' })
    expect((await Promise.all(ids.map(take))).map(({ status }) => status)).toEqual([201, 201])
  }
  expect(await cluster.sql("SELECT id FROM templates WHERE alias = 'same'")).toHaveLength(1)
  for (const { id } of await cluster.sql("SELECT id FROM templates WHERE kind = 'snapshot'"))
    await first.api('DELETE', `/templates/${id}`)
  for (const id of ids) await Sandbox.kill(id, first.client)
})

test('a rolling restart of the workers, with client streams open, drops none', async () => {
  await withStreamsInFlight(sandbox, async () => {
    for (const number of [1, 2]) {
      expect(await cluster.stop(`w${number}`)).toBe(0)
      expect(pathsIn(first, `workers/w${number}/executions/*`)).toEqual([])
      await cluster.startWorker(number)
    }
  })
  await witness.step()
})
