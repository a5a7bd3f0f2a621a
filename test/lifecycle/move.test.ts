import { afterAll, beforeAll, expect, test } from 'bun:test'
import { command, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { soleGuest, workersOf } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { Witness } from '../support/witness.ts'

let server: Server
let witness: Witness
beforeAll(async () => {
  server = await Server.start()
  witness = await Witness.start(await server.create({ timeoutMs: 3_600_000 }))
})
afterAll(() => server.close())

test('a command, a terminal, a watch, an upload and a download lose and repeat no byte across moves', async () => {
  const { sandbox } = witness
  await withStreamsInFlight(sandbox, async () => {
    for (let round = 0; round < 6; round++) {
      const before = await server.execution(sandbox)
      const after = await server.move(sandbox)
      expect(after.generation).toBe(before.generation + 1)
      expect(after.worker).not.toBe(before.worker)
      await witness.step()
    }
  })
})

test('streams outlast moves that follow each other with no gap', async () => {
  const { sandbox } = witness
  const { generation } = await server.execution(sandbox)
  const moves = () => Promise.all([1, 2, 3].map(() => server.move(sandbox)))
  await withStreamsInFlight(sandbox, moves, [command, terminal])
  expect((await server.execution(sandbox)).generation).toBe(generation + 3)
})

test('a move destroys its source, and the timeline tells of the refusal and the repair', async () => {
  const { sandbox } = witness
  await witness.step()
  const from = await server.execution(sandbox)
  const to = await server.move(sandbox)
  await witness.step()
  expect((await soleGuest(server, sandbox)).folder).toEndWith(
    `${to.worker}/executions/${sandbox.sandboxId}.${to.generation}`,
  )

  const at = ({ generation, worker }: typeof from) => ({ generation, worker })
  expect((await server.events(sandbox)).slice(-6)).toMatchObject([
    { kind: 'saving', ...at(from), reason: `moving to ${to.worker}` },
    { kind: 'starting', ...at(to) },
    { kind: 'activating', ...at(to) },
    { kind: 'running', ...at(to) },
    { kind: 'refusal', verdict: 'RefreshRoute', ...at(from) },
    { kind: 'repair', from: at(from), to: at(to) },
  ])
})

test('a move to a worker that does not exist is refused, and changes nothing', async () => {
  const before = await server.execution(witness.sandbox)
  await expect(server.move(witness.sandbox, 'w9')).rejects.toThrow('404: there is no worker named "w9"')
  expect(await server.execution(witness.sandbox)).toEqual(before)
})

test('a drain moves every sandbox off a worker with its streams, and the worker takes no more', async () => {
  const { sandbox } = witness
  const second = await Witness.start(await server.create())
  const { worker } = await server.execution(sandbox)
  await server.move(second.sandbox, worker)
  const path = `/berth/v1/workers/${worker}/drain`

  const drain = async () =>
    expect((await server.api('POST', path)).body).toMatchObject({ state: 'draining', sandboxes: 0 })
  await withStreamsInFlight(sandbox, drain, [command, terminal])
  for (const each of [witness, second]) await each.step()
  expect((await server.execution(await server.create())).worker).not.toBe(worker)
  await expect(server.move(sandbox)).rejects.toThrow('no other worker has room')

  await server.api('DELETE', path)
  expect((await workersOf(server)).map(({ state }) => state)).toEqual(['ready', 'ready'])
  expect((await server.move(sandbox)).worker).toBe(worker)
})
