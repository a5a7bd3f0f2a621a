import { afterAll, beforeAll, expect, test } from 'bun:test'
import * as fs from 'node:fs'
import { basename, join } from 'node:path'
import { DEFAULT_CACHE_FOLDER } from '../../src/cli/setup/provision.ts'
import { MiB } from '../../src/common/limits.ts'
import { Artifacts } from '../../src/storage/artifacts.ts'
import type { Manifest } from '../../src/storage/manifest.ts'
import { guestPaths } from '../../src/wire/guest-layout.ts'
import { pathsIn } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { replaceInStates, republish, stateOf } from '../support/stored.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

let server: Server
let witness: Witness
beforeAll(async () => {
  server = await Server.start()
  witness = await Witness.start(await server.create({ timeoutMs: 3_600_000 }))
})
afterAll(() => server.close())

/** Pauses the sandbox, and returns its snapshot once that is the only one. */
async function pause() {
  await witness.sandbox.pause()
  const folder = await until(() => pathsIn(server, 'snapshots/*').length === 1 && pathsIn(server, 'snapshots/*')[0])
  const path = join(folder as string, 'manifest.json')
  return { folder: folder as string, path, manifest: JSON.parse(fs.readFileSync(path, 'utf8')) as Manifest }
}

async function expectRefusal(reason: string): Promise<void> {
  const answer = await server.api('POST', `/sandboxes/${witness.sandbox.sandboxId}/connect`, {})
  expect(answer.body).toMatchObject({ code: 422, message: expect.stringContaining(reason) })
  expect((await witness.sandbox.getInfo()).state).toBe('paused')
  expect(pathsIn(server, 'workers/*/executions/*')).toEqual([])
}

async function expectResumed(): Promise<void> {
  await witness.sandbox.connect({ timeoutMs: 3_600_000 })
  await witness.step()
}

test('a damaged or missing chunk or manifest is refused with the reason, and the snapshot is kept', async () => {
  const { folder, path, manifest } = await pause()
  const [, digest] = Object.values(manifest.files)[0].chunks[0]
  const chunk = join(folder, digest)
  const cases: [string, Uint8Array | undefined, string][] = [
    [chunk, undefined, `chunk ${digest} is missing`],
    [chunk, Buffer.from('rot'), `chunk ${digest} is unreadable`],
    [chunk, Bun.zstdCompressSync('other bytes'), `chunk ${digest} does not match its digest`],
    [path, undefined, 'its manifest is missing'],
    [path, Buffer.from(JSON.stringify({ ...manifest, files: {} })), 'its manifest does not match its digest'],
  ]
  for (const [file, replacement, reason] of cases) {
    fs.renameSync(file, `${file}.good`)
    if (replacement) fs.writeFileSync(file, replacement)
    await expectRefusal(reason)
    fs.renameSync(`${file}.good`, file)
  }
  await expectResumed()
})

test('a snapshot from another CPU, runtime or release is refused with the reason, and kept', async () => {
  const { folder, manifest } = await pause()
  const { pins } = manifest
  const publish = (changed: object) => republish(server, basename(folder), () => ({ ...manifest, ...changed }))
  const absent = '0'.repeat(64)
  const cases: [object, string][] = [
    [{ pins: { ...pins, cpuFeatures: [...pins.cpuFeatures, 'avx9000'] } }, 'it needs a CPU with avx9000'],
    [{ pins: { ...pins, runtime: { ...pins.runtime, name: 'firecracker' } } }, 'it needs firecracker'],
    [{ pins: { ...pins, runtime: { ...pins.runtime, build: absent } } }, `the runtime ${absent} is missing`],
    [{ pins: { ...pins, agent: absent } }, `the agent ${absent} is missing`],
    [{ format: 2 }, 'it was written by a newer Berth'],
  ]
  for (const [changed, reason] of cases) {
    publish(changed)
    await expectRefusal(reason)
  }
  publish({})
  // Placement knows what it needs, and tries no worker that lacks it.
  const { generation } = stateOf(server, witness.sandbox)
  replaceInStates(server, '"runtime":"gvisor"', '"runtime":"firecracker"')
  await expectRefusal('no worker can restore the snapshot: it needs firecracker')
  expect(stateOf(server, witness.sandbox).generation).toBe(generation)
  replaceInStates(server, '"runtime":"firecracker"', '"runtime":"gvisor"')
  await expectResumed()
})

test('a snapshot resumes with the agent build that it pins, after the current one has changed', async () => {
  const { agent } = (await pause()).manifest.pins
  await server.stop()
  // The next release: a cache in which the agent's recipe gives a build with one more line.
  const [cache, next] = [process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER, join(server.dataDir, 'next-release')]
  const [installed, release] = [join(server.dataDir, 'artifacts'), new Artifacts(next)]
  const changed = await release.create(async (folder) => {
    fs.cpSync(join(installed, agent), folder, { recursive: true })
    fs.appendFileSync(join(folder, 'agent.js'), '\n// the next release\n')
  })
  for (const digest of fs.readdirSync(installed)) await release.adopt(digest, new Artifacts(installed))
  for (const name of fs.readdirSync(cache).filter((name) => /^recipe-\w+$/.test(name))) {
    fs.writeFileSync(join(next, name), fs.readFileSync(join(cache, name), 'utf8').replace(agent, changed))
  }
  server.flags.push('--cache-dir', next)
  await server.start()

  const isNext = async (sandbox = witness.sandbox) =>
    (await sandbox.files.read(`${guestPaths.agent}/agent.js`)).endsWith('// the next release\n')
  const fresh = await server.create()
  expect(await isNext(fresh)).toBe(true)
  await fresh.kill()
  await expectResumed()
  await server.move(witness.sandbox)
  await witness.step()
  expect(await isNext()).toBe(false)
})

test.each([
  ['of a running sandbox', async () => {}],
  ['after a move', () => server.move(witness.sandbox)],
])('a second snapshot %s stores only what changed', async (_, between) => {
  const { sandbox } = witness
  await sandbox.commands.run(`head -c ${48 * MiB} /dev/urandom >bulk`)
  const filesOf = async () => {
    const { snapshotId } = await sandbox.createSnapshot()
    return pathsIn(server, `snapshots/${snapshotId}/*`).map((path) => fs.statSync(path))
  }
  const first = new Set((await filesOf()).map(({ ino }) => ino))
  await sandbox.commands.run(`head -c ${MiB} /dev/urandom >>bulk`)
  await between()
  const second = await filesOf()
  const sizeOf = (files: fs.Stats[]) => files.reduce((sum, { size }) => sum + size, 0)
  expect(sizeOf(second)).toBeGreaterThan(49 * MiB)
  expect(sizeOf(second.filter(({ ino }) => !first.has(ino)))).toBeWithin(MiB, 20 * MiB)
})
