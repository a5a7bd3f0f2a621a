import { afterAll, expect, test } from 'bun:test'
import { existsSync, readdirSync, readFileSync, realpathSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { Sandbox, Template, waitForFile } from 'e2b'
import { mayStayFrozen } from '../../src/linux/cgroup.ts'
import { sh } from '../support/envd.ts'
import { isAlive, isFrozen, pathsIn, soleGuest } from '../support/machine-state.ts'
import { type GuestNote, Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1', '--pool-size', '1')
afterAll(() => server.close())

async function metric(name: string): Promise<number> {
  const response = await fetch(`${server.url}/berth/v1/workers/w1/metrics`, { headers: { 'x-api-key': server.key } })
  const line = (await response.text()).split('\n').find((line) => line.startsWith(`berth_${name} `))
  return Number(line?.split(' ')[1] ?? 0)
}
const claims = () => metric('launches_total{source="pool"}')

/** The guests that wait in the pool, once there are that many. */
async function pooled(count: number): Promise<GuestNote[]> {
  await until(async () => (await metric('pooled_guests')) === count)
  const claimed = server.guests().map(({ folder }) => realpathSync(folder))
  const paths = pathsIn(server, 'workers/w1/pool/*/guest.json').filter((path) => !claimed.includes(dirname(path)))
  return paths.map((path) => ({ ...JSON.parse(readFileSync(path, 'utf8')), folder: dirname(path) }))
}
const runtimeOf = ({ guest }: GuestNote) => guest.processes.runtime.pid

let first: Sandbox

test('a pooled guest has no way out, and its claim gives it an identity, variables and a policy', async () => {
  const [waiting] = await pooled(1)
  expect(readdirSync(join(waiting.folder, 'bridge'))).toEqual(['bridge.sock'])
  first = await server.create({ envs: { MINE: 'first' }, allowInternetAccess: false })
  expect(runtimeOf(await soleGuest(server, first))).toBe(runtimeOf(waiting))
  expect(await sh(first, 'echo $MINE $E2B_SANDBOX_ID | tee note')).toBe(`first ${first.sandboxId}`)
  await sh(first, 'getent hosts a.test || true')
  await until(async () => (await server.events(first)).some(({ verdict }) => verdict === 'denied'))
})

test('creates at once never share a guest, and find nothing of an earlier sandbox', async () => {
  await pooled(1)
  const before = await claims()
  const sandboxes = await Promise.all([server.create(), server.create()])
  expect(await claims()).toBeGreaterThan(before)
  expect(new Set(server.guests().map(runtimeOf)).size).toBe(3)
  for (const sandbox of sandboxes) {
    expect(await sh(sandbox, 'ls; echo "$MINE$E2B_SANDBOX_ID"')).toBe(sandbox.sandboxId)
    await sandbox.kill()
  }
})

test('a restarted worker keeps the sandboxes that came from its pool, and ends the guests that waited', async () => {
  const [waiting] = await pooled(1)
  const { activation } = await server.execution(first)
  process.kill(server.pidOf('w1'), 'SIGKILL')
  await until(async () => (await server.execution(first)).activation > activation)
  expect(await sh(first, 'cat note')).toBe(`first ${first.sandboxId}`)
  expect(isAlive(runtimeOf(waiting))).toBe(false)
})

test('a sandbox from the pool pauses and resumes, and its guest never goes back there', async () => {
  const { folder } = await soleGuest(server, first)
  const real = realpathSync(folder)
  await first.pause()
  await until(() => !existsSync(real))
  await first.connect()
  expect(await sh(first, 'cat note')).toBe(`first ${first.sandboxId}`)
  await first.kill()
})

test('a guest that dies in the pool costs a create nothing but time', async () => {
  const [waiting] = await pooled(1)
  process.kill(runtimeOf(waiting), 'SIGKILL')
  await until(() => !isAlive(runtimeOf(waiting)))
  const sandbox = await server.create()
  expect(await sh(sandbox, 'echo alive')).toBe('alive')
  await sandbox.kill()
})

test("a template's start command waits frozen, and runs on for its sandbox", async () => {
  const counting = Template()
    .fromBaseImage()
    .setStartCmd('while sleep 0.05; do echo >>/tmp/ticks; done', waitForFile('/tmp/ticks'))
  await Template.build(counting, 'counting', server.client)
  const create = () => server.api('POST', '/sandboxes', { templateID: 'counting' })
  await create()
  const waiting = await pooled(2)
  await until(() => waiting.every((guest) => isFrozen(guest) === mayStayFrozen()))
  const { sandboxID: sandboxId } = (await create()).body
  expect(waiting.map(runtimeOf)).toContain(runtimeOf(await soleGuest(server, { sandboxId })))
  const sandbox = await Sandbox.connect(sandboxId, server.client)
  const ticks = await sandbox.files.read('/tmp/ticks')
  await until(async () => (await sandbox.files.read('/tmp/ticks')) !== ticks)
})
