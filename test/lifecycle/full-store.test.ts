import { afterAll, beforeAll, expect, test } from 'bun:test'
import { mkdirSync, rmSync, statfsSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { MiB } from '../../src/common/limits.ts'
import { run } from '../../src/common/run.ts'
import { command, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { pathsIn } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

const server = new Server(['--workers', '1'])
const small = {
  store: join(server.dataDir, 'snapshots'),
  worker: join(server.dataDir, 'workers/w1/executions'),
}
let witness: Witness

beforeAll(async () => {
  for (const folder of Object.values(small)) {
    mkdirSync(folder, { recursive: true })
    await run(['mount', '-t', 'tmpfs', '-o', 'size=128m', 'tmpfs', folder])
  }
  await server.start()
  witness = await Witness.start(await server.create({ timeoutMs: 3_600_000 }))
})
afterAll(async () => {
  await witness.sandbox.kill()
  await server.stop()
  const leaks = server.leaks()
  await run(['umount', ...Object.values(small)])
  rmSync(server.dataDir, { recursive: true })
  expect(leaks).toEqual([])
})

function room(folder: string): number {
  const { bavail, bsize } = statfsSync(folder)
  return bavail * bsize
}

/** Leaves less room than any snapshot needs. */
function fill(folder: string, left = MiB / 4): Disposable {
  // Beside the generations' folders, and under a name that is no snapshot's.
  const path = join(folder, '.ballast')
  writeFileSync(path, Buffer.alloc(room(folder) - left))
  return { [Symbol.dispose]: () => rmSync(path) }
}

test.each([
  ['the store full', small.store, MiB / 4],
  ["no room on the worker for the kernel's state", small.worker, MiB / 4],
  ["no room on the worker for the guest's pages", small.worker, 4 * MiB],
])('with %s, a pause, move or fork fails and the sandbox runs on', async (_, folder, left) => {
  const { sandbox } = witness
  const { generation } = await server.execution(sandbox)
  const refused = { code: 507, message: 'there is no room on the server for the snapshot' }
  const attempts = async () => {
    using _ballast = fill(folder, left)
    const path = `/sandboxes/${sandbox.sandboxId}`
    expect((await server.api('POST', `${path}/pause`, {})).body).toMatchObject(refused)
    expect((await server.api('POST', `/berth/v1${path}/move`, { worker: 'w1' })).body).toMatchObject(refused)
    expect((await server.api('POST', `${path}/fork`, {})).body).toMatchObject(refused)
    await witness.step()
  }
  await withStreamsInFlight(sandbox, attempts, [command, terminal])
  expect(await server.execution(sandbox)).toMatchObject({ generation, state: 'running' })
  expect(pathsIn(server, 'snapshots/*')).toEqual([])
})

test('a disk-only pause that finds the store full lets the stopped processes run on', async () => {
  await witness.sandbox.commands.run(`head -c ${MiB} /dev/urandom >bulk`)
  using _ballast = fill(small.store)
  await expect(witness.sandbox.pause({ keepMemory: false })).rejects.toThrow('no room')
  await witness.step()
})

test('over many pauses the store holds one snapshot, and its size levels off', async () => {
  const usedAfter = async (cycles: number) => {
    for (let cycle = 0; cycle < cycles; cycle++) {
      await witness.sandbox.pause()
      await witness.sandbox.connect()
      await witness.step()
    }
    await until(() => pathsIn(server, 'snapshots/*').length === 1)
    return 128 * MiB - room(small.store)
  }
  const early = await usedAfter(2)
  expect(await usedAfter(8)).toBeLessThan(1.5 * early)
})
