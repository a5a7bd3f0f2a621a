import { afterAll, expect, test } from 'bun:test'
import { HOUR } from '../../src/common/limits.ts'
import { isAlive, isFrozen, recover, soleGuest, workerIs } from '../support/machine-state.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'
import { DirectCluster } from './support/direct.ts'

const cluster = await DirectCluster.start('--lease-seconds', '4')
const server = cluster.via(1)
const database = new URL(cluster.databaseUrl).pathname.slice(1)
afterAll(() => cluster.close())

async function withReplicasStopped(restore: () => Promise<void>): Promise<void> {
  await Promise.all(['c1', 'c2'].map((name) => cluster.stop(name)))
  await restore()
  await Promise.all([1, 2].map((number) => cluster.startReplica(number)))
}

const bothReady = () => Promise.all(['w1', 'w2'].map((name) => workerIs(server, name, 'ready')))

test('a restored database does not silently resume a snapshot that has been run past, nor use a generation twice', async () => {
  const [witness, untouched] = await Promise.all(
    [1, 2].map(async () => Witness.start(await server.create({ timeoutMs: HOUR }))),
  )
  const { sandbox } = witness
  await witness.step()
  await sandbox.pause()
  const restore = await cluster.postgres.backUp(database)
  await sandbox.connect()
  await witness.step()
  // This gives it an activation that the backup does not know.
  const changed = await server.api('PUT', `/sandboxes/${untouched.sandbox.sandboxId}/network`, {
    denyOut: ['0.0.0.0/0'],
  })
  expect(changed.status).toBe(204)
  const { generation } = await server.execution(sandbox)
  // The workers' key bundle is now later than the backup's.
  await server.api('POST', '/berth/v1/signing-keys/rotate')
  await until(async () => (await server.api('GET', '/berth/v1/signing-keys')).body.stage === 'retiring')

  await withReplicasStopped(restore)
  await bothReady()
  await untouched.step()
  await until(() => server.guests(sandbox).length === 0)
  await expect(sandbox.connect()).rejects.toThrow(
    `it has run as generation ${generation} since the database's record of it`,
  )
  expect((await recover(server, sandbox)).body.generation).toBeGreaterThan(generation)
  witness.count = 1
  await witness.step()
})

test('a generation that was replaced while its worker was away stays retired, though the restored database names it', async () => {
  const witness = await Witness.start(await server.create({ timeoutMs: HOUR }))
  const { sandbox } = witness
  const { snapshotId } = await sandbox.createSnapshot()
  const [old, { worker }] = [await soleGuest(server, sandbox), await server.execution(sandbox)]
  const restore = await cluster.postgres.backUp(database)
  const pid = cluster.pidOf(worker)
  process.kill(pid, 'SIGSTOP')
  let hasThawed = false
  let watcher: Timer
  try {
    const { generation } = (
      await until(async () => {
        const answer = await recover(server, sandbox, snapshotId)
        return answer.status === 200 && answer
      })
    ).body
    expect(generation).toBe(2)
    await withReplicasStopped(restore)
    watcher = setInterval(() => (hasThawed ||= !isFrozen(old) && isAlive(old.guest.processes.runtime.pid)), 1)
  } finally {
    process.kill(pid, 'SIGCONT')
  }
  await until(() => !isAlive(old.guest.processes.runtime.pid)).finally(() => clearInterval(watcher))
  expect(hasThawed).toBe(false)
  await bothReady()
  const { body } = await until(async () => {
    const answer = await recover(server, sandbox, snapshotId)
    return answer.status === 200 && answer
  })
  expect(body.generation).toBeGreaterThan(2)
  await witness.step()
})
