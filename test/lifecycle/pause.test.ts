import { afterAll, beforeAll, expect, test } from 'bun:test'
import type { Sandbox } from 'e2b'
import { MINUTE } from '../../src/common/limits.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

let server: Server
let sandbox: Sandbox
beforeAll(async () => {
  server = await Server.start()
  sandbox = await server.create({ timeoutMs: 30 * MINUTE })
})
afterAll(() => server.close())

const run = async (script: string) => (await sandbox.commands.run(script)).stdout
const isPaused = async (sandbox: Sandbox) => (await sandbox.getInfo()).state === 'paused'

test('connect puts the end off, and never brings it forward', async () => {
  const { endAt } = await sandbox.getInfo()
  await sandbox.connect()
  expect((await sandbox.getInfo()).endAt).toEqual(endAt)
  await sandbox.connect({ timeoutMs: 60 * MINUTE })
  expect((await sandbox.getInfo()).endAt.getTime()).toBeGreaterThanOrEqual(endAt.getTime() + 30 * MINUTE)
})

test('unsynced writes, renames, deletions and memory are exact after each of ten pauses', async () => {
  const witness = await Witness.start(sandbox)
  const expected = new Map<string, string>()
  for (let round = 0; round < 10; round++) {
    await sandbox.files.write(['a', 'b'].map((name) => ({ path: `rounds/${name}${round}`, data: `${name}${round}\n` })))
    await sandbox.files.rename(`rounds/a${round}`, `rounds/renamed${round}`)
    if (round > 0) await sandbox.files.remove(`rounds/b${round - 1}`)
    expected
      .set(`renamed${round}`, `a${round}`)
      .set(`b${round}`, `b${round}`)
      .delete(`b${round - 1}`)
    await sandbox.pause()
    await sandbox.connect()
    expect(await run('cd rounds; grep -H . *')).toBe(
      [...expected]
        .map((pair) => `${pair.join(':')}\n`)
        .sort()
        .join(''),
    )
    await witness.step()
  }
})

test('a paused sandbox holds no guest, and refuses requests and a second pause until it is connected to', async () => {
  expect(await sandbox.pause()).toBe(true)
  expect(server.guests(sandbox)).toEqual([])
  expect(await sandbox.pause()).toBe(false)
  await expect(sandbox.files.read('/etc/passwd')).rejects.toThrow('paused')
  await sandbox.connect()
  expect(await run('echo back')).toBe('back\n')
})

test("the guest's clock is right after a restore", async () => {
  await sandbox.pause()
  // A clock that had stood still would now be behind by more than the allowance below.
  await Bun.sleep(1500)
  await sandbox.connect()
  const before = Date.now()
  const inside = Number(await run('echo $EPOCHREALTIME')) * 1000
  expect(inside).toBeWithin(before - 250, Date.now() + 250)
})

test('a pause ends attached streams; a new reader then gets everything, and one that never reads is dropped', async () => {
  const bytes = 30_000_000
  const options = { background: true, stdin: true, timeoutMs: 0 } as const
  const first = await sandbox.commands.run(`echo ready; read -r; yes | head -c ${bytes}`, options)
  await sandbox.pause()
  await expect(first.wait()).rejects.toThrow('paused')
  await sandbox.connect()

  const message = Buffer.from(JSON.stringify({ process: { pid: first.pid } }))
  const stalled = await fetch(`${server.url}/process.Process/Connect`, {
    method: 'POST',
    headers: { ...server.headersFor(sandbox), 'content-type': 'application/connect+json' },
    body: Buffer.concat([Buffer.of(0, 0, 0, 0, message.length), message]),
  })
  const reader = await sandbox.commands.connect(first.pid, { timeoutMs: 0 })
  await reader.sendStdin('\n')
  expect((await reader.wait()).stdout === `ready\n${'y\n'.repeat(bytes / 2)}`).toBe(true)
  expect((await stalled.text()).slice(-300)).toContain('this reader stopped reading')
})

test('at its timeout a sandbox that asked for it pauses, and any request resumes it with nothing lost', async () => {
  const witness = await Witness.start(await server.create({ lifecycle: { onTimeout: 'pause', autoResume: true } }))
  for (const _ of [1, 2]) {
    await witness.step()
    await witness.sandbox.setTimeout(1000)
    await until(() => isPaused(witness.sandbox))
  }
  const { generation } = (await server.events(witness.sandbox)).findLast(
    ({ kind }: { kind: string }) => kind === 'paused',
  )
  // Requests that arrive together share one resume.
  await Promise.all([witness.step(), witness.sandbox.files.list('.'), witness.sandbox.commands.list()])
  expect((await server.execution(witness.sandbox)).generation).toBe(generation + 1)
})

test('without auto-resume, a sandbox that paused at its timeout waits for connect', async () => {
  const witness = await Witness.start(await server.create({ lifecycle: { onTimeout: 'pause' } }))
  await witness.sandbox.setTimeout(1000)
  await until(() => isPaused(witness.sandbox))
  await expect(witness.step()).rejects.toThrow('paused')
  await witness.sandbox.connect()
  await witness.step()
})

test('by default a sandbox ends at its timeout, and its timeline says why', async () => {
  const brief = await server.create({ timeoutMs: 1000 })
  await until(async () => !(await brief.isRunning()) && server.guests(brief).length === 0)
  expect(await server.events(brief)).toContainEqual(
    expect.objectContaining({ kind: 'ended', reason: 'it reached its timeout' }),
  )
})
