import { afterAll, expect, test } from 'bun:test'
import { randomBytes } from 'node:crypto'
import { inParallel } from '../../src/common/in-parallel.ts'
import { limits, MiB } from '../../src/common/limits.ts'
import { agentMemoryMiB, outputOf, RawClient, settled, sh, sha256 } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })
const raw = new RawClient(server, sandbox)

const numbers = (count: number) => `${Array.from({ length: count }, (_, index) => index + 1).join('\n')}\n`

test('bytes arrive unchanged on both streams, and text split anywhere decodes whole', async () => {
  await sandbox.files.write(
    'print.py',
    `import os, sys, time
for stream in sys.stdout.buffer, sys.stderr.buffer:
    for part in ['€'.encode() * 200000, *[bytes([b]) for b in '😀'.encode()], bytes.fromhex(sys.argv[1])]:
        stream.write(part); stream.flush(); time.sleep(0.01)`,
  )
  const text = `${'€'.repeat(200_000)}😀`
  const { stdout, stderr } = await sandbox.commands.run('python3 print.py ""')
  expect([sha256(stdout), sha256(stderr)]).toEqual([sha256(text), sha256(text)])

  const messages = await Array.fromAsync((await raw.start(['python3', 'print.py', 'ff00c328fe'])).messages)
  const expected = sha256(Buffer.concat([Buffer.from(text), Buffer.from('ff00c328fe', 'hex')]))
  expect([sha256(outputOf(messages)), sha256(outputOf(messages, 'stderr'))]).toEqual([expected, expected])
})

test('stderr is not left behind while stdout chatters', async () => {
  const line = 'for n in {1..20}; do for _ in {1..1000}; do echo x; done; echo "<$n>" >&2; echo "<$n>"; done'
  const messages = await Array.fromAsync((await raw.start(['bash', '-c', line])).messages)
  const arrival = (stream: 'stdout' | 'stderr', text: string) =>
    messages.findIndex((message) => outputOf([message], stream).includes(text))
  for (let n = 1; n <= 20; n++) {
    expect(arrival('stderr', `<${n}>`)).toBeWithin(0, arrival('stdout', `<${n}>`) + 4)
  }
})

test('all output precedes the exit event, 200 times over', async () => {
  const expected = sha256(numbers(100_000))
  await inParallel(Array(200).keys(), 4, async () => {
    const messages = await Array.fromAsync((await raw.start(['seq', '1', '100000'])).messages)
    expect(messages.at(-2)?.event?.end?.exitCode).toBe(0)
    expect(sha256(outputOf(messages))).toBe(expected)
  })
})

test("a command whose reader has left runs on, and the agent's memory stays bounded", async () => {
  const before = await agentMemoryMiB(sandbox)
  const flood = await raw.start(['sh', '-c', 'dd if=/dev/zero bs=1M count=256; touch flooded; exec cat'])
  flood.disconnect()
  let peak = 0
  await until(async () => {
    peak = Math.max(peak, await agentMemoryMiB(sandbox))
    return sandbox.files.exists('flooded')
  })
  expect(peak - before).toBeLessThan(100)
  expect(await sandbox.commands.kill(flood.pid)).toBe(true)
})

test('a lone slow reader holds its command back, and loses nothing', async () => {
  const { messages } = await raw.start(['sh', '-c', 'head -c 64M /dev/zero; touch caught-up'])
  await sh(sandbox, `sleep ${(limits.readerStall + 500) / 1000}`)
  expect(await sandbox.files.exists('caught-up')).toBe(false)
  expect(outputOf(await Array.fromAsync(messages)).length).toBe(64 * MiB)
})

test('a stalled reader beside a live one is dropped with an error, and the live one gets every byte', async () => {
  const stalled = await raw.start(['sh', '-c', 'read go; head -c 48M /dev/zero'])
  const live = await sandbox.commands.connect(stalled.pid)
  await sandbox.commands.sendStdin(stalled.pid, '\n')
  expect((await live.wait()).stdout.length).toBe(48 * MiB)
  const messages = await Array.fromAsync(stalled.messages)
  expect(messages.at(-1)?.error).toMatchObject({ code: 'resource_exhausted' })
  expect(messages.some(({ event }) => event?.end)).toBe(false)
})

test('a command returns without waiting for its background child, which survives later writes', async () => {
  expect(await sh(sandbox, 'sleep 300 & echo hi')).toBe('hi')
  const chatty = '(while [ ! -e go ]; do echo tick; sleep 0.02; done; seq 100000 && touch survived) & echo hi'
  expect(await sh(sandbox, chatty)).toContain('hi')
  await sandbox.files.write('go', '')
  await until(() => sandbox.files.exists('survived'))
})

test('stdin is at its end by default; when enabled it carries 10 MB in order, and can be closed', async () => {
  expect(await sh(sandbox, 'cat')).toBe('')
  const input = randomBytes(5_000_000).toString('hex')
  const cat = await sandbox.commands.run('cat', { background: true, stdin: true })
  await sandbox.commands.sendStdin(cat.pid, input.slice(0, 9_000_000))
  await sandbox.commands.sendStdin(cat.pid, input.slice(9_000_000))
  await sandbox.commands.closeStdin(cat.pid)
  expect(sha256((await cat.wait()).stdout)).toBe(sha256(input))
})

test('a quiet stream gets keepalives as often as it asks', async () => {
  const quiet = await raw.start(['cat'], { 'keepalive-ping-interval': '1' })
  expect((await quiet.messages.next()).value).toEqual({ event: { keepalive: {} } })
  await sandbox.commands.kill(quiet.pid)
  quiet.disconnect()
})

test('300 open command streams starve neither each other nor a file read', async () => {
  const streams = await Promise.all(Array.from({ length: 300 }, () => raw.start(['cat'])))
  await sandbox.files.write('beside', 'served')
  expect(await sandbox.files.read('beside')).toBe('served')
  await inParallel(streams, 8, async ({ pid, messages }) => {
    await sandbox.commands.sendStdin(pid, `${pid}`)
    await sandbox.commands.closeStdin(pid)
    const rest = await Array.fromAsync(messages)
    expect([`${outputOf(rest)}`, rest.at(-2)?.event?.end?.exitCode]).toEqual([`${pid}`, 0])
  })
})

test('a command whose worker is killed under it reports all its output and its real exit code', async () => {
  const command = await sandbox.commands.run('seq 50000; read go; seq 50001 100000; exit 7', {
    ...{ background: true, stdin: true, timeoutMs: 0 },
  })
  process.kill(server.pidOf('w1'), 'SIGKILL')
  await sandbox.commands.sendStdin(command.pid, '\n')
  const { exitCode, stdout } = await settled(command.wait())
  expect([exitCode, sha256(stdout)]).toEqual([7, sha256(numbers(100_000))])
})
