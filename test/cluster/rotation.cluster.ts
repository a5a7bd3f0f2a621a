import { afterAll, expect, test } from 'bun:test'
import { Sandbox } from 'e2b'
import { HOUR, MINUTE } from '../../src/common/limits.ts'
import { command, portConnection, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { workerIs } from '../support/machine-state.ts'
import { PortApp } from '../support/port-app.ts'
import { until } from '../support/until.ts'
import { DirectCluster } from './support/direct.ts'

// In real time: both an old key and a revoked caller's capability last 135 s, so one wait serves the two tests.

const cluster = await DirectCluster.start('--lease-seconds', '6')
const [first, second] = [cluster.via(1), cluster.via(2)]
afterAll(() => cluster.close())

const status = async (via = second) => (await via.api('GET', '/berth/v1/signing-keys')).body
const reaches = (stage: string) =>
  until(async () => (await Bun.sleep(200).then(() => status())).stage === stage, { ms: 4 * MINUTE })
let revoked: { at: number; ended: Promise<{ at: number; error: Error }> }

test('a key rotation under load gives no error, and a worker that missed it catches up', async () => {
  const app = await PortApp.create(first)
  const { sandbox } = app
  const there = await Sandbox.connect(sandbox.sandboxId, { ...second.client, timeoutMs: HOUR })
  const { worker } = await first.execution(sandbox)
  const idle = worker === 'w1' ? 'w2' : 'w1'
  const behind = await first.create({ timeoutMs: HOUR })
  await first.move(behind, idle)

  const key = (await first.api('POST', '/berth/v1/keys', { tenant: 'default' })).body
  const theirs = await Sandbox.connect(sandbox.sandboxId, { ...second.client, apiKey: key.key })
  const stream = await theirs.commands.run('while sleep 1; do echo; done', { background: true, timeoutMs: 0 })
  await first.api('DELETE', `/berth/v1/keys/${key.id}`)
  revoked = { at: Date.now(), ended: stream.wait().catch((error) => ({ at: Date.now(), error })) }

  let [isOver, requests] = [false, 0]
  // Each port is a scope of its own, so new capabilities are signed, and checked by the gateway, all the while.
  const load = async () => {
    for (; !isOver; requests++) {
      await Promise.all([sandbox.files.list('/'), there.files.list('/'), app.seen('/'), Bun.sleep(50)])
      expect(await (await app.fetch('/', { port: 10_000 + requests })).json()).toMatchObject({ reason: 'port_closed' })
    }
  }
  const rotate = async () => {
    const before = await status()
    const absent = cluster.pidOf(idle)
    process.kill(absent, 'SIGSTOP')
    let early: Promise<unknown>
    try {
      const begun = await first.api('POST', '/berth/v1/signing-keys/rotate')
      expect(begun).toMatchObject({ status: 202, body: { stage: 'publishing', signing: before.signing } })
      expect((await second.api('POST', '/berth/v1/signing-keys/rotate')).status).toBe(412)
      await reaches('retiring')
      // It was waited for while its lease lasted.
      expect((await first.api('GET', '/berth/v1/workers')).body.find(({ id }) => id === idle).state).toBe('unreachable')
      early = behind.files.write('early', 'signed with a key that its worker has not heard of')
      await first.healthy()
    } finally {
      process.kill(absent, 'SIGCONT')
    }
    await early
    await workerIs(first, idle, 'ready')
    await second.move(sandbox)
    await reaches('settled')
    const after = await status(first)
    expect([after.published, after.signing === before.signing]).toEqual([[after.signing], false])
    await first.move(sandbox)
  }
  const streams = [command, terminal, (of: Sandbox) => portConnection(first, of)]
  await withStreamsInFlight(sandbox, () => Promise.all([load(), rotate().finally(() => (isOver = true))]), streams)
  expect(requests).toBeGreaterThan(100)
  expect((await first.events(sandbox)).filter(({ verdict }) => verdict === 'Deny')).toEqual([])
})

test("a revoked key's stream has ended, at another replica than the one that was told", async () => {
  const { at, error } = await revoked.ended
  expect(error.message).toContain('revoked')
  expect(at - revoked.at).toBeLessThan(135_000)
})
