import { afterAll, beforeAll, expect, test } from 'bun:test'
import { NotEnoughSpaceError, type Sandbox } from 'e2b'
import { limits, MiB } from '../../src/common/limits.ts'
import { GATEWAY_ADDRESS } from '../../src/wire/egress.ts'
import { SandboxCgroups } from '../../src/worker/machine/sandbox-cgroups.ts'
import { RUNTIME, Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const MEMORY_MIB = 512
const DISK_MIB = 1024
/** In MiB: what a kernel of its own, and a real file system, keep for themselves. */
const OVERHEAD = RUNTIME === 'firecracker' ? { memory: 64, disk: 40 } : { memory: 0, disk: 0 }
const LONG = { timeoutMs: 0, requestTimeoutMs: 0 }

let server: Server
let neighbour: Sandbox

beforeAll(async () => {
  server = await Server.start(...`--workers 1 --cpus 1 --memory-mib ${MEMORY_MIB} --disk-mib ${DISK_MIB}`.split(' '))
  neighbour = await create()
})
afterAll(() => server.close())

const create = () => server.create({ timeoutMs: 3_600_000, requestTimeoutMs: 0 })
const answers = async (sandbox: Sandbox, user = 'user') =>
  expect((await sandbox.commands.run('echo alive', { ...LONG, user })).stdout).toBe('alive\n')
const failureOf = (work: Promise<unknown>) => work.then(() => undefined).catch((error) => error)

async function python(sandbox: Sandbox, program: string, options = {}) {
  await sandbox.files.write('/tmp/program.py', program)
  return sandbox.commands.run('python3 /tmp/program.py', { ...LONG, ...options })
}

test('a sandbox sees its own size, not the machine', async () => {
  const { stdout } = await neighbour.commands.run(
    "awk '/MemTotal/ {print $2}' /proc/meminfo; df -k --output=size / | tail -1",
    LONG,
  )
  const [memory, disk] = stdout
    .trim()
    .split(/\s+/)
    .map((kibibytes) => Number(kibibytes) / 1024)
  expect(memory).toBeWithin(MEMORY_MIB - OVERHEAD.memory, MEMORY_MIB + 1)
  expect(disk).toBeWithin(DISK_MIB - OVERHEAD.disk, DISK_MIB + 1)
})

test('a worker pool that exceeds the memory limit dies with the reason, and all else lives on', async () => {
  const sandbox = await create()
  const bystander = await sandbox.commands.run('sleep 3000', { ...LONG, background: true })
  const pool = `
import multiprocessing
def hoard(_):
    kept = []
    while True: kept.append(b'x' * 2**22)
multiprocessing.Pool(4).map(hoard, range(4))`
  for (let round = 0; round < 2; round++) {
    const failure = await failureOf(python(sandbox, pool))
    expect(failure?.message).toContain(`out of memory: the sandbox reached its limit of ${MEMORY_MIB} MiB`)
    await answers(sandbox)
  }
  await answers(neighbour)
  expect((await sandbox.commands.list()).map(({ pid }) => pid)).toEqual([bystander.pid])
  expect((await sandbox.getInfo()).state).toBe('running')
  await until(async () => (await server.events(sandbox)).some(({ kind }) => kind === 'out_of_memory'))
  await sandbox.kill()
})

test('a workload close to the memory limit is left alone, also across a pause', async () => {
  const sandbox = await create()
  const holder = `
import os, sys
kept = [os.urandom(2**20) for _ in range(${MEMORY_MIB - 150})]
print('held', flush=True)
sys.stdin.read()
print(len(kept))`
  const handle = await python(sandbox, holder, { background: true, stdin: true })
  await until(() => handle.stdout, { ms: 600_000 })
  await sandbox.pause()
  await sandbox.connect()
  const resumed = await sandbox.commands.connect(handle.pid, LONG)
  await sandbox.commands.closeStdin(handle.pid)
  expect((await resumed.wait()).stdout).toBe(`held\n${MEMORY_MIB - 150}\n`)
  await sandbox.kill()
})

for (const user of ['user', 'root']) {
  test(`a fork bomb run as ${user} stops at the limit, is reported as that, and can be killed`, async () => {
    const sandbox = await create()
    const bomb = `
import os, threading, time
threading.stack_size(2**16)
count = 1
try:
    while count < 5000:
        if count % 16: threading.Thread(target=time.sleep, args=[3000], daemon=True).start()
        else: os.posix_spawn('/bin/sleep', ['sleep', '3000'], {})
        count += 1
except (RuntimeError, BlockingIOError): pass
print(count, flush=True)
time.sleep(3000)`
    const handle = await python(sandbox, bomb, { background: true, user })
    expect(Number(await until(() => handle.stdout, { ms: 600_000 }))).toBeLessThanOrEqual(limits.processesPerUser)
    if (user === 'user') {
      // Work enough that Bun wants more threads, which must not count against the user.
      const envs = { LARGE: 'x'.repeat(100_000) }
      for (let tries = 0; tries < 100; tries++) await failureOf(sandbox.commands.run('true', { ...LONG, envs }))
      expect((await failureOf(answers(sandbox)))?.message).toContain(`limit of ${limits.processesPerUser} processes`)
    }
    await answers(sandbox, 'root')
    await answers(neighbour)
    expect(await handle.kill()).toBe(true)
    await until(() =>
      answers(sandbox, user).then(
        () => true,
        () => false,
      ),
    )
    await sandbox.kill()
  })
}

test('the shell fork bomb is contained, and the sandbox can still be used and deleted', async () => {
  const sandbox = await create()
  const bomb = await sandbox.commands.run('f() { f | f & }; f; exec sleep 3000', { ...LONG, background: true })
  const ended = failureOf(bomb.wait())
  await Promise.race([ended, until(() => bomb.stderr.includes('fork') || bomb.exitCode !== undefined, { ms: 600_000 })])
  await answers(neighbour)
  await bomb.kill()
  expect((await ended).message).toContain('killed')
  await until(() =>
    answers(sandbox).then(
      () => true,
      () => false,
    ),
  )
  expect(await sandbox.kill()).toBe(true)
})

test('a full disk is reported as that, keeps the old file, and is usable again once cleared', async () => {
  const sandbox = await create()
  await sandbox.files.write('kept', 'the old contents')
  // Larger than the memory limit, too: files are not memory.
  const failure = await failureOf(sandbox.commands.run('yes > /tmp/filler', LONG))
  expect(failure?.stderr).toContain('No space left on device')
  expect((await sandbox.files.getInfo('/tmp/filler')).size).toBeGreaterThan((DISK_MIB - OVERHEAD.disk - 8) * MiB)
  expect(await failureOf(sandbox.files.write('kept', 'x'.repeat(4 * MiB)))).toBeInstanceOf(NotEnoughSpaceError)
  expect(await sandbox.files.read('kept')).toBe('the old contents')
  await neighbour.files.write('file', 'x'.repeat(4 * MiB))
  await sandbox.files.remove('/tmp/filler')
  await sandbox.files.write('kept', 'x'.repeat(4 * MiB))
  await sandbox.kill()
})

test("busy processes and a flooded gateway together get the sandbox's CPU quota, and no more", async () => {
  const sandbox = await create()
  const { guest, bridge } = new SandboxCgroups(server.guests(sandbox)[0].cgroup)
  // Malformed look-ups, which go no further than the sandbox's own gateway.
  const flood = `
import socket, time
udp, end = socket.socket(type=socket.SOCK_DGRAM), time.time() + 120
while time.time() < end: udp.sendto(bytes(12), ('${GATEWAY_ADDRESS}', 53))`
  await sandbox.commands.run('for i in 1 2 3 4; do while :; do :; done & done', LONG)
  await python(sandbox, flood, { background: true })
  const used = () => guest.cpuMilliseconds() + bridge.cpuMilliseconds()
  const before = { all: used(), bridge: bridge.cpuMilliseconds(), at: performance.now() }
  await until(() => used() - before.all > 2000 && bridge.cpuMilliseconds() - before.bridge > 200, { ms: 600_000 })
  expect((used() - before.all) / (performance.now() - before.at)).toBeLessThan(1.1)
  await sandbox.kill()
})
