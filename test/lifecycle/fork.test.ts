import { afterAll, beforeAll, expect, test } from 'bun:test'
import { Sandbox } from 'e2b'
import { agentFiles, command, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { cgroupOf, pathsIn, soleGuest } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

let server: Server
let witness: Witness
beforeAll(async () => {
  server = await Server.start()
  witness = await Witness.start(await server.create({ timeoutMs: 3_600_000 }))
  await witness.step()
})
afterAll(() => server.close())

async function fork(sandbox: Sandbox, count = 1): Promise<[Sandbox, ...Sandbox[]]> {
  const forks = await sandbox.fork({ count })
  for (const each of forks) if (each instanceof Error) throw each
  return forks as [Sandbox, ...Sandbox[]]
}

test('forks and creates each have their own ID, kernel randomness and interpreter randomness', async () => {
  const sandboxes = [...(await fork(witness.sandbox, 4)), await server.create(), await server.create()]
  const script = `echo $E2B_SANDBOX_ID; python3 -Sc 'import os, random
print(os.urandom(16).hex(), open("/dev/urandom", "rb").read(16).hex(), random.random())'`
  const drawn = await Promise.all(
    sandboxes.map(async (sandbox) => (await sandbox.commands.run(script)).stdout.trim().split(/\s/)),
  )
  expect(drawn.map(([id]) => id)).toEqual(sandboxes.map(({ sandboxId }) => sandboxId))
  expect(new Set(drawn.flat()).size).toBe(4 * sandboxes.length)
  await Promise.all(sandboxes.map((sandbox) => sandbox.kill()))
})

test("snapshots and forks leave every one of the source's streams intact", async () => {
  const { sandbox } = witness
  const before = await server.execution(sandbox)
  await withStreamsInFlight(sandbox, async () => {
    const { snapshotId } = await sandbox.createSnapshot()
    await Sandbox.deleteSnapshot(snapshotId, server.client)
    const [copy] = await fork(sandbox)
    // The copy has dropped the upload that it inherited, and finishes none of it.
    await until(async () => !(await agentFiles(copy)).includes('/.berth/'))
    expect(await copy.files.exists('uploaded')).toBe(false)
    await copy.kill()
  })
  expect(await server.execution(sandbox)).toEqual(before)
  await sandbox.commands.run('rm uploaded downloaded')
})

test('after fork upon fork under streams both ways, the source answers and goes back to idling', async () => {
  const { sandbox } = witness
  const forkOften = async () => {
    for (let round = 0; round < 6; round++) await (await fork(sandbox))[0].kill()
  }
  await withStreamsInFlight(sandbox, forkOften, [command, terminal])
  await witness.step()
  const cgroup = cgroupOf(await soleGuest(server, sandbox))
  await until(async () => {
    const before = cgroup.cpuMilliseconds()
    await Bun.sleep(500)
    return cgroup.cpuMilliseconds() - before < 25
  })
})

test('each restore of a snapshot starts from that instant, and its writes reach no other', async () => {
  let source = witness
  for (let round = 0; round < 5; round++) {
    const { snapshotId } = await source.sandbox.createSnapshot()
    const { count } = source
    await source.step()
    const restored = new Witness(await Sandbox.create(snapshotId, server.client), count)
    await restored.step()
    await Sandbox.deleteSnapshot(snapshotId, server.client)
    if (source !== witness) await source.sandbox.kill()
    source = restored
  }
  await source.sandbox.kill()
})

test('clean-up keeps what a paused fork needs after its parent is gone, and removes the rest', async () => {
  const [child] = await fork(witness.sandbox)
  await witness.sandbox.kill()
  const { worker } = await server.execution(child)
  await child.pause()
  await until(() => pathsIn(server, 'snapshots/*').length === 1)
  await server.api('POST', `/berth/v1/workers/${worker}/drain`)
  await child.connect()
  expect((await server.execution(child)).worker).not.toBe(worker)
  await new Witness(child, witness.count).step()
  await child.kill()
  await until(() => pathsIn(server, 'snapshots/*').length === 0)
})
