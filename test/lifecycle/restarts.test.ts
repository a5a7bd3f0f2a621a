import { afterAll, beforeAll, expect, test } from 'bun:test'
import { command, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { cgroupOf, isFrozen, soleGuest, workerIs } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

let server: Server
let running: Witness
let paused: Witness
beforeAll(async () => {
  server = await Server.start('--lease-seconds', '4')
  const start = async () => Witness.start(await server.create({ timeoutMs: 3_600_000 }))
  ;[running, paused] = await Promise.all([start(), start()])
})
afterAll(() => server.close())

async function expectStillPausedAndWhole(): Promise<void> {
  await expect(paused.step()).rejects.toThrow('paused')
  await paused.sandbox.connect()
  await paused.step()
}

test('Ctrl-C pauses everything and leaves nothing behind, and the next start has it all', async () => {
  await running.step()
  await paused.sandbox.pause()
  expect(await server.stop('SIGINT')).toBe(0)
  expect(server.leaks()).toEqual([])
  await server.start()
  await running.step()
  await expectStillPausedAndWhole()
})

test('with every Berth process killed, the next start adopts running guests and keeps paused ones', async () => {
  await paused.sandbox.pause()
  const { guest } = await soleGuest(server, running.sandbox)
  for (const pid of [server.process?.pid, ...['control', 'w1', 'w2'].map((name) => server.pidOf(name))]) {
    process.kill(pid as number, 'SIGSTOP')
  }
  const children = ['control', 'w1', 'w2'].map((name) => server.pidOf(name))
  await server.stop('SIGKILL')
  for (const pid of children) process.kill(pid, 'SIGKILL')
  await server.start()
  await running.step()
  expect((await soleGuest(server, running.sandbox)).guest).toEqual(guest)
  await expectStillPausedAndWhole()
})

test('a control outage longer than the lease freezes guests, and loses nothing', async () => {
  const { sandbox } = running
  const guest = await soleGuest(server, sandbox)
  const { endAt } = await sandbox.getInfo()
  const outage = async () => {
    process.kill(server.pidOf('control'), 'SIGSTOP')
    try {
      await until(() => isFrozen(guest))
      const used = cgroupOf(guest).cpuMilliseconds()
      await Bun.sleep(1500)
      expect(cgroupOf(guest).cpuMilliseconds()).toBe(used)
    } finally {
      process.kill(server.pidOf('control'), 'SIGCONT')
    }
    await running.step()
  }
  await withStreamsInFlight(sandbox, outage, [command, terminal])
  expect(await soleGuest(server, sandbox)).toEqual(guest)
  // The time spent frozen is given back.
  expect((await sandbox.getInfo()).endAt.getTime()).toBeGreaterThan(endAt.getTime() + 1000)
})

test('a sandbox whose worker has stopped since its pause resumes on another', async () => {
  const { worker } = await server.execution(paused.sandbox)
  await paused.sandbox.pause()
  process.kill(server.pidOf(worker), 'SIGSTOP')
  try {
    await paused.sandbox.connect()
    expect((await server.execution(paused.sandbox)).worker).not.toBe(worker)
    await paused.step()
  } finally {
    process.kill(server.pidOf(worker), 'SIGCONT')
  }
  await workerIs(server, worker, 'ready')
  await soleGuest(server, paused.sandbox)
})

test('a sandbox on a hung worker is frozen by its bridge, and can still be deleted', async () => {
  const { sandbox } = running
  const [guest, { worker }] = [await soleGuest(server, sandbox), await server.execution(sandbox)]
  process.kill(server.pidOf(worker), 'SIGSTOP')
  try {
    await until(() => isFrozen(guest))
    await workerIs(server, worker, 'unreachable')
    expect(await sandbox.kill()).toBe(true)
  } finally {
    process.kill(server.pidOf(worker), 'SIGCONT')
  }
  await until(() => server.guests(sandbox).length === 0)
})
