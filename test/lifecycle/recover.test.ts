import { afterAll, beforeAll, expect, test } from 'bun:test'
import type { Sandbox } from 'e2b'
import { crashRuntime, recover, soleGuest } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

let server: Server
beforeAll(async () => {
  server = await Server.start()
})
afterAll(() => server.close())

async function killRuntime(sandbox: Sandbox, outcome: 'lost' | 'ended') {
  await crashRuntime(await soleGuest(server, sandbox))
  const changes = async () =>
    (await server.events(sandbox)).filter((event: object) => 'activation' in event && !('count' in event))
  await until(async () => (await changes()).at(-1).kind === outcome)
  return (await changes()).at(-1)
}

test('a sandbox whose runtime is killed is reported lost, and goes back only when its owner asks', async () => {
  const witness = await Witness.start(await server.create())
  const { sandbox } = witness
  await witness.step()
  await server.move(sandbox)
  await witness.step()
  const command = await sandbox.commands.run('sleep 1000', { background: true })

  expect((await killRuntime(sandbox, 'lost')).reason).toContain('its runtime process')
  await expect(command.wait()).rejects.not.toHaveProperty('exitCode')
  await expect(sandbox.connect()).rejects.toThrow(`/berth/v1/sandboxes/${sandbox.sandboxId}/recover`)
  await expect(witness.step()).rejects.toThrow('recover')

  expect(await recover(server, sandbox)).toMatchObject({ status: 200, body: { generation: 3 } })
  await new Witness(sandbox, 1).step()
  expect(await server.events(sandbox)).toContainEqual(
    expect.objectContaining({ reason: expect.stringContaining('rolled back to snapshot') }),
  )
})

test("recover takes one of the sandbox's own snapshots, and no other's, and never a running sandbox", async () => {
  const witness = await Witness.start(await server.create())
  const { sandbox } = witness
  const own = await sandbox.createSnapshot()
  const foreign = await (await server.create()).createSnapshot()
  await witness.step()
  await server.move(sandbox)
  expect((await recover(server, sandbox)).body.message).toContain('only an unreachable or lost sandbox')

  await killRuntime(sandbox, 'lost')
  expect((await recover(server, sandbox, foreign.snapshotId)).body.message).toContain('not a snapshot of this sandbox')
  expect((await recover(server, sandbox, own.snapshotId)).status).toBe(200)
  await new Witness(sandbox, 0).step()
})

test('a sandbox with no snapshot ends when its runtime is killed, and its timeline says why', async () => {
  const sandbox = await server.create()
  expect((await killRuntime(sandbox, 'ended')).reason).toContain('its runtime process')
  expect(await sandbox.isRunning()).toBe(false)
  await until(() => server.guests(sandbox).length === 0)
})

test('a sandbox that was snapshotted but never paused can go back to that snapshot', async () => {
  const witness = await Witness.start(await server.create())
  const { snapshotId } = await witness.sandbox.createSnapshot()
  await witness.step()
  await killRuntime(witness.sandbox, 'lost')
  expect(await recover(server, witness.sandbox, snapshotId)).toMatchObject({ status: 200 })
  await new Witness(witness.sandbox, 0).step()
})
