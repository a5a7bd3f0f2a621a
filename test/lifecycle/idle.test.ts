import { afterAll, expect, test } from 'bun:test'
import { MiB } from '../../src/common/limits.ts'
import { mayStayFrozen } from '../../src/linux/cgroup.ts'
import { gvisor } from '../../src/runtimes/gvisor/gvisor.ts'
import { sh } from '../support/envd.ts'
import { cgroupOf, isFrozen, soleGuest } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start()
afterAll(() => server.close())

test('a sandbox with nothing to do is frozen until it is next used, and one with a process or a stream is not', async () => {
  const [sleeping, watched] = [await server.create(), await server.create()]
  await sh(sleeping, 'setsid sleep 600 >/dev/null 2>&1 &')
  await watched.files.watchDir('/tmp', () => {}, { timeoutMs: 0 })
  const idle = await Promise.all(Array.from({ length: 3 }, () => server.create()))
  for (const sandbox of idle) {
    const guest = await soleGuest(server, sandbox)
    await until(() => isFrozen(guest) === mayStayFrozen())
  }
  for (const sandbox of [sleeping, watched]) expect(isFrozen(await soleGuest(server, sandbox))).toBe(false)

  const [used, snapshotted, moved] = idle
  const before = Math.floor(Date.now() / 1000)
  expect(Number(await sh(used, 'date +%s'))).toBeGreaterThanOrEqual(before - 1)
  await snapshotted.createSnapshot()
  await server.move(moved)
  for (const sandbox of idle) expect(await sh(sandbox, 'echo awake')).toBe('awake')
})

test('what its work used is given back before it is frozen', async () => {
  const sandbox = await server.create()
  const guest = await soleGuest(server, sandbox)
  await sh(sandbox, `head -c 500M /dev/zero >large && python3 -c "b'x' * (700 << 20)"`)
  await sh(sandbox, 'rm large')
  await until(() => isFrozen(guest) === mayStayFrozen())
  const used = () => cgroupOf(guest).memoryCharged() + gvisor.diskUsed(guest)
  expect(await until(() => used() < 150 * MiB)).toBe(true)
})

test('a frozen sandbox outlives its bridge, and the death of its runtime is reported by its next request', async () => {
  const sandbox = await server.create()
  const frozenGuest = async () => {
    await sh(sandbox, 'echo kept >>file')
    const guest = await soleGuest(server, sandbox)
    await until(() => isFrozen(guest) === mayStayFrozen())
    return guest.guest.processes
  }
  process.kill((await frozenGuest()).bridge.pid, 'SIGKILL')
  expect(await sh(sandbox, 'cat file')).toBe('kept')
  process.kill((await frozenGuest()).runtime.pid, 'SIGKILL')
  await expect(sh(sandbox, 'true')).rejects.toThrow('its runtime process has ended')
})
