import { afterAll, expect, test } from 'bun:test'
import { MiB } from '../../src/common/limits.ts'
import { Server } from '../support/server.ts'
import { failureOf, Workbench } from './workbench.ts'

const server = await Server.start('--workers', '1', '--build-store-mib', '10')
const bench = new Workbench(server)
afterAll(() => server.close().finally(() => bench.close()))

const upload = async (mib: number, key?: string) => (await bench.upload('a', Buffer.alloc(mib * MiB), key)).status
const clear = () => server.api('DELETE', '/berth/v1/build-cache')
const writing = (mib: number) => bench.template().fromBaseImage().runCmd(`head -c ${mib}M /dev/urandom > data`)

test("a tenant's uploads are bounded together, whether or not their size is announced, until it drops them", async () => {
  const other = (await server.api('POST', '/berth/v1/keys', { tenant: 'other' })).body.key
  expect([await upload(6), await upload(6), await upload(6, other)]).toEqual([200, 507, 200])
  const refusal = await bench.upload('b', new Blob([Buffer.alloc(6 * MiB)]).stream().pipeThrough(new TransformStream()))
  expect((await refusal.json()).message).toContain('--build-store-mib allows 10')
  expect(await upload(3)).toBe(200)
  await clear()
  expect(await upload(9)).toBe(200)
  await clear()
})

test('a step is charged for what it adds, and the cache gives way to an upload', async () => {
  const failing = writing(6).runCmd('touch more').runCmd('false')
  for (const _ of ['first', 'again']) expect(await failureOf(bench.build(failing, 'cached'))).toMatch(/^step 3/)
  expect(bench.log).toContain('CACHED [2/3] RUN touch more')
  expect(await upload(6)).toBe(200)
  expect(await failureOf(bench.build(failing, 'cached'))).toMatch(/^step 1: .*would take 1[23] MiB/)
  await clear()
})

test('an image that there is no room for fails its build, and counts no more', async () => {
  expect(await failureOf(bench.build(writing(1), 'large'))).toMatch(/would take \d{3} MiB.*delete a template/)
  expect(await upload(9)).toBe(200)
})
