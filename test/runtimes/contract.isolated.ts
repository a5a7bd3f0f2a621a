import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { existsSync } from 'node:fs'
import type { Socket } from 'node:net'
import { Sandbox } from 'e2b'
import { HOUR } from '../../src/common/limits.ts'
import { A, B, EVERYTHING, Lab, sayAddress } from '../support/egress-lab.ts'
import { startPython } from '../support/guest-python.ts'
import { command, portConnection, terminal, withStreamsInFlight } from '../support/in-flight.ts'
import { crashRuntime, isFrozen, soleGuest } from '../support/machine-state.ts'
import { RUNTIME } from '../support/server.ts'
import { SLOWNESS, until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

// What every runtime must do. It takes few snapshots, so that an emulated machine can run it too.

const LONG = { timeoutMs: 0 }
const lab = await Lab.start()
const server = await lab.startServer(
  '--memory-mib',
  '256',
  '--cpus',
  '1',
  '--lease-seconds',
  `${SLOWNESS > 1 ? 40 : 3}`,
)
const sandbox = await server.create({ timeoutMs: HOUR, network: { allowOut: ['a.test'], denyOut: [EVERYTHING] } })
const witness = await Witness.start(sandbox)
await lab.http(sayAddress, 80)
afterAll(() => server.close().finally(() => lab.close()))

const run = async (script: string, on = sandbox) => (await on.commands.run(script, LONG)).stdout
const streams = [command, terminal, (of: Sandbox) => portConnection(server, of)]

test('it is the runtime that was asked for, with the image under a private disk', async () => {
  expect((await server.execution(sandbox)).runtime).toBe(RUNTIME)
  await run('echo changed | sudo tee /etc/issue; sudo rm /etc/debian_version')
  const other = await server.create()
  expect(await run('grep -c changed /etc/issue; ls /etc/debian_version', other)).toBe('0\n/etc/debian_version\n')
  const drawn = 'cat /proc/sys/kernel/random/boot_id'
  expect(await run(drawn, other)).not.toBe(await run(drawn))
  await other.kill()
})

test('the gateway is its only network', async () => {
  expect(await run(`curl -s -w ' ' a.test ${B} b.test || :`)).toBe(`${A}   `)
  expect(lab.arrivals).toEqual([A])
})

test('a command, a terminal and a port connection survive a move, and an outbound connection is reset', async () => {
  const python = await startPython(sandbox)
  const accepted = Promise.withResolvers<Socket>()
  await python(`s = dial('a.test', ${await lab.tcp(accepted.resolve)}); s.settimeout(None); s.send(b'.')`)
  await once(await accepted.promise, 'data')
  const waiting = python('s.recv(1)')
  const before = await server.execution(sandbox)
  await withStreamsInFlight(sandbox, () => server.move(sandbox), streams)
  const after = await server.execution(sandbox)
  expect([after.worker === before.worker, after.generation]).toEqual([false, before.generation + 1])
  expect(await waiting).toMatch(/^reset$|ConnectionAborted/)
  expect(await python(`get('${A}', 'a.test')`)).toBe(A)
  await witness.step()
})

test('a snapshot leaves streams intact, and its clone does nothing until its clock and randomness are its own', async () => {
  const drawing = `
import os, time
log = os.open('drawn', os.O_WRONLY | os.O_CREAT)
while True:
    os.write(log, b'%s %f\\n' % (os.urandom(8).hex().encode(), time.time()))
    time.sleep(0.002)`
  const drawer = await sandbox.commands.run('exec python3 -Sc "$SCRIPT"', {
    ...LONG,
    background: true,
    envs: { SCRIPT: drawing },
  })
  await until(() => sandbox.files.exists('drawn'))
  const { count } = witness
  let snapshotId = ''
  await withStreamsInFlight(sandbox, async () => ({ snapshotId } = await sandbox.createSnapshot()), streams)
  await drawer.kill()
  await witness.step()

  // A clock that had stood still would be behind by more than the allowance below.
  await Bun.sleep(1500)
  const restoredAfter = Date.now() - 500
  const clone = await Sandbox.create(snapshotId, { ...server.client, timeoutMs: HOUR })
  const inSource = new Set((await sandbox.files.read('drawn')).split('\n'))
  const own = await until(async () => {
    const lines = (await clone.files.read('drawn')).split('\n').filter((line) => !inSource.has(line))
    return lines.length > 2 && lines.map((line) => line.split(' '))
  })
  expect(Number(own[0][1]) * 1000).toBeWithin(restoredAfter, Date.now() + 500)
  expect([...inSource].join()).not.toContain(own[1][0])
  await new Witness(clone, count).step()
  await clone.kill()
})

test('unsynced files and memory are exact after a pause, which leaves no guest', async () => {
  await run('head -c 3000000 /dev/urandom >random; sha256sum random >sum')
  await sandbox.pause()
  expect(server.guests(sandbox)).toEqual([])
  await sandbox.connect({ timeoutMs: HOUR })
  await witness.step()
  // Past any cache, so that the disk itself is shown to be as of the same instant.
  await run("sync; sudo sh -c 'echo 3 >/proc/sys/vm/drop_caches' || :")
  expect(await run('sha256sum -c sum')).toBe('random: OK\n')
})

test.each([
  ['its worker', async () => server.pidOf((await server.execution(sandbox)).worker)],
  ['its bridge', async () => (await soleGuest(server, sandbox)).guest.processes.bridge.pid],
])('streams survive the death of %s', async (_, victim) => {
  const kill = async () => {
    process.kill(await victim(), 'SIGKILL')
    await witness.step()
  }
  await withStreamsInFlight(sandbox, kill, streams)
})

test('it freezes when its lease lapses, and carries on when that is renewed', async () => {
  const [guest, worker] = [await soleGuest(server, sandbox), server.pidOf((await server.execution(sandbox)).worker)]
  process.kill(worker, 'SIGSTOP')
  await until(() => isFrozen(guest)).finally(() => process.kill(worker, 'SIGCONT'))
  await witness.step()
})

test('a disk-only pause keeps the files and deletions, and ends the processes', async () => {
  await sandbox.pause({ keepMemory: false })
  await sandbox.connect({ timeoutMs: HOUR })
  expect(await run('sha256sum -c sum; cat /etc/issue; ls /etc/debian_version || :')).toBe('random: OK\nchanged\n')
  expect(await sandbox.commands.list()).toEqual([])
})

test('the death of its runtime is reported as that, and leaves nothing behind', async () => {
  const guest = await soleGuest(server, sandbox)
  await crashRuntime(guest)
  await until(() => ![guest.folder, ...Object.values(guest.cgroup.folders)].some((path) => existsSync(path)))
  await expect(run('true')).rejects.toThrow('its runtime process has ended')
})
