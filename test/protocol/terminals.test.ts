import { afterAll, expect, test } from 'bun:test'
import { randomBytes } from 'node:crypto'
import { failure, isRunning, settled, sh, sha256 } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { Terminal } from '../support/terminal.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })

const [CTRL_C, CTRL_D, CTRL_Z] = ['\x03', '\x04', '\x1a']

test('a terminal has the size asked for, and its foreground job hears of a resize', async () => {
  const terminal = await Terminal.open(sandbox, { cols: 100, rows: 30 })
  expect(await terminal.run('stty size')).toContain('30 100')
  await terminal.type(`sh -c 'trap "stty size; exit" WINCH; echo ready$?; while :; do sleep 0.1; done'\r`)
  await terminal.shows(/ready0/)
  await sandbox.pty.resize(terminal.handle.pid, { cols: 132, rows: 43 })
  expect(await terminal.prompt()).toContain('43 132')
})

test('a terminal belongs to its user', async () => {
  const terminal = await Terminal.open(sandbox)
  expect(await terminal.run('stat -c owner=%U $(tty)')).toContain('owner=user')
})

test('Ctrl-C interrupts the foreground job alone', async () => {
  const terminal = await Terminal.open(sandbox)
  await terminal.type('sleep 2001 & sleep 2002\r')
  await until(() => isRunning(sandbox, 'sleep 2002'))
  await terminal.type(CTRL_C)
  await terminal.prompt()
  expect(await terminal.run('echo status=$?')).toContain('status=130')
  expect([await isRunning(sandbox, 'sleep 2001'), await isRunning(sandbox, 'sleep 2002')]).toEqual([true, false])
})

test('Ctrl-Z stops a job, and bg and fg carry it on', async () => {
  const terminal = await Terminal.open(sandbox)
  await terminal.type('sleep 2003\r')
  await until(() => isRunning(sandbox, 'sleep 2003'))
  await terminal.type(CTRL_Z)
  expect(await terminal.prompt()).toContain('Stopped')
  expect(await terminal.run('bg; jobs')).toContain('Running')
  await terminal.type('fg\r')
  await terminal.shows(/sleep 2003\r\n/)
  await until(async () => {
    await terminal.type(CTRL_C)
    return !(await isRunning(sandbox, 'sleep 2003'))
  })
})

test("Ctrl-D ends a program's input, and then the shell", async () => {
  const terminal = await Terminal.open(sandbox)
  await terminal.type('wc -l\r')
  await until(() => isRunning(sandbox, 'wc -l'))
  await terminal.type(`a\rb\r${CTRL_D}`)
  expect(await terminal.prompt()).toMatch(/\b2\r\n/)
  await terminal.type(CTRL_D)
  expect((await terminal.handle.wait()).exitCode).toBe(0)
})

test("a shell's exit code follows its last output, even with a job left behind", async () => {
  const terminal = await Terminal.open(sandbox)
  await terminal.type('nohup sleep 2004 & seq 20000; exit 6\r')
  expect((await settled(terminal.handle.wait())).exitCode).toBe(6)
  await terminal.shows(/19999\r\n20000\r\n/)
  expect((await failure(terminal.type('x'))).message).toContain('no running process')
})

test.each([
  ['line by line', 'stty -echo'],
  ['raw', 'stty raw -echo'],
])('a paste of 1 MB arrives whole at a program that reads %s', async (_, mode) => {
  const paste = randomBytes(500_000)
    .toString('hex')
    .replace(/(.{99})./g, '$1\n')
  const terminal = await Terminal.open(sandbox)
  await terminal.type(`${mode}; echo ready$?; head -c ${paste.length} | sha256sum\r`)
  await terminal.shows(/ready0/)
  await terminal.type(paste)
  expect(await terminal.prompt()).toContain(sha256(paste))
})

test('another client can attach to a terminal, and sees what it showed', async () => {
  const terminal = await Terminal.open(sandbox)
  await terminal.run('echo before$?')
  await terminal.handle.disconnect()
  const shown: Uint8Array[] = []
  const again = await sandbox.pty.connect(terminal.handle.pid, {
    onData: (bytes) => void shown.push(bytes),
  })
  await terminal.type('echo after$?; exit\r')
  await again.wait()
  expect(`${Buffer.concat(shown)}`).toMatch(/before0.*after0/s)
})

test('killing a terminal ends its jobs too', async () => {
  const terminal = await Terminal.open(sandbox)
  await terminal.type('sleep 2005 & sleep 2006\r')
  await until(async () => (await sh(sandbox, "pgrep -cxf 'sleep 200[56]' || :")) === '2')
  expect(await sandbox.pty.kill(terminal.handle.pid)).toBe(true)
  expect((await settled(terminal.handle.wait())).exitCode).toBe(-1)
  await until(async () => !(await isRunning(sandbox, 'sleep 200[56]')))
})
