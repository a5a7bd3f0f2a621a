import { afterAll, expect, test } from 'bun:test'
import { Sandbox, TimeoutError } from 'e2b'
import { limits } from '../../src/common/limits.ts'
import {
  envelope,
  failure,
  isRunning,
  messagesIn,
  outcome,
  outputOf,
  RawClient,
  responseTo,
  STREAM_TYPE,
  settled,
  sh,
} from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { SLOWNESS, until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000, envs: { SHARED: 'sandbox', SHADOWED: 'sandbox' } })
const raw = new RawClient(server, sandbox)

const isListed = async (pid: number) => (await sandbox.commands.list()).some((listed) => listed.pid === pid)
const isServing = async (port: number) => (await outcome(sandbox, `curl -sI localhost:${port}`)).exitCode === 0

test('a command runs as the user named, in its home, with its groups and no way back to root', async () => {
  const who = 'echo $(id -un) $(id -Gn) $USER $HOME $PWD'
  expect(await sh(sandbox, who)).toBe('user user sudo user /home/user /home/user')
  expect(await sh(sandbox, who, { user: 'root' })).toBe('root root root /root /root')
  expect(await sh(sandbox, 'python3 -c "import os; print(os.getresuid(), os.getresgid())"')).toBe(
    '(1000, 1000, 1000) (1000, 1000, 1000)',
  )
  expect((await outcome(sandbox, 'cat /etc/shadow')).stderr).toContain('Permission denied')
  expect((await failure(sh(sandbox, 'true', { user: 'nemo' }))).message).toContain('no user named "nemo"')
})

test('a command inherits three descriptors, and no ignored or blocked signal', async () => {
  expect(await sh(sandbox, 'ls /proc/self/fd')).toBe('0\n1\n2\n3')
  expect(await sh(sandbox, 'yes | head -1; echo "$PIPESTATUS"')).toBe('y\n141')
  const script = 'import signal as s; print(s.pthread_sigmask(s.SIG_BLOCK, []), s.getsignal(s.SIGHUP).name)'
  expect(await sh(sandbox, `python3 -c '${script}'`)).toBe('set() SIG_DFL')
})

test("a command's variables lie over the sandbox's, and last for that command alone", async () => {
  const envs = { SHADOWED: 'command', ODD: 'a=b\n"é" $x' }
  expect(await sh(sandbox, 'echo "$SHARED $SHADOWED $ODD"', { envs })).toBe(`sandbox command ${envs.ODD}`)
  expect(await sh(sandbox, 'echo "$SHADOWED$ODD"')).toBe('sandbox')
})

test('a working directory can be absolute or under the home, and one that cannot be used is named', async () => {
  await sandbox.files.makeDir('sub dir')
  for (const cwd of ['/home/user/sub dir', 'sub dir', '~/sub dir'])
    expect(await sh(sandbox, 'pwd', { cwd })).toBe('/home/user/sub dir')
  for (const cwd of ['/nowhere', '/etc/passwd', '/etc/passwd/below', '/root'])
    expect((await failure(sh(sandbox, 'pwd', { cwd }))).message).toContain(`working directory ${cwd}`)
})

test('any user can open /dev/stdout, /dev/stderr and /dev/stdin', async () => {
  for (const user of ['user', 'root']) {
    const result = await outcome(sandbox, 'echo a >/dev/stdout; echo b >/dev/stderr; cat /dev/stdin <(echo c)', {
      user,
    })
    expect([result.stdout, result.stderr]).toEqual(['a\nc\n', 'b\n'])
  }
})

test('a program that cannot be started is an error that names it', async () => {
  for (const [cmd, code] of [
    ['no-such-program', 'not_found'],
    ['/etc/passwd', 'permission_denied'],
  ] as const) {
    const [answer] = await Array.fromAsync((await raw.stream('process.Process/Start', { process: { cmd } })).messages)
    expect(answer?.error).toEqual({ code, message: expect.stringContaining(cmd) })
  }
})

test('a signal reaches a handler, and a death by signal is not passed off as an exit code', async () => {
  const { pid, messages } = await raw.start(['bash', '-c', 'trap "exit 3" TERM; echo ready; read'])
  await messages.next()
  await raw.call('process.Process/SendSignal', { process: { pid }, signal: 'SIGNAL_SIGTERM' })
  expect((await Array.fromAsync(messages)).at(-2)?.event?.end?.exitCode).toBe(3)
  expect(await outcome(sandbox, 'kill -9 $$')).toMatchObject({ exitCode: -1, error: 'signal: killed' })
  expect(await sandbox.commands.kill(pid)).toBe(false)
  expect(await sandbox.commands.kill(1)).toBe(false)
})

test('the agent shrugs off the signals that Linux keeps from init', async () => {
  await sh(sandbox, 'for name in HUP INT QUIT TERM USR1 USR2; do kill -$name 1; done', { user: 'root' })
  expect(await sh(sandbox, 'echo alive')).toBe('alive')
})

test('a kill ends the whole tree, a child in a session of its own included', async () => {
  const shell = await sandbox.commands.run('setsid -w python3 -m http.server 8001 & wait', { background: true })
  await until(() => isServing(8001))
  expect(await shell.kill()).toBe(true)
  expect((await settled(shell.wait())).exitCode).toBe(-1)
  await until(async () => !(await isServing(8001)))
  expect(await isListed(shell.pid)).toBe(false)
})

test('a timeout ends the whole tree, and is reported as a timeout', async () => {
  const command = 'sleep 1001 & setsid -w sleep 1002 & : >begun; wait'
  expect(await failure(sh(sandbox, command, { timeoutMs: 3000 * SLOWNESS }))).toBeInstanceOf(TimeoutError)
  expect(await sandbox.files.exists('begun')).toBe(true)
  await until(async () => !(await isRunning(sandbox, 'sleep 100[12]')))
  expect((await sandbox.commands.list()).filter(({ args }) => args.includes(command))).toEqual([])
})

test('a disconnect never kills: another client finds the command, its earlier output and its end', async () => {
  const options = { background: true, stdin: true, timeoutMs: 0 } as const
  const first = await sandbox.commands.run('echo early; read word; echo "$word"; exit 5', options)
  await until(() => first.stdout)
  await first.disconnect()
  const other = await Sandbox.connect(sandbox.sandboxId, server.client)
  expect(await isListed(first.pid)).toBe(true)
  const again = await other.commands.connect(first.pid)
  await other.commands.sendStdin(first.pid, 'late\n')
  expect(await settled(again.wait())).toMatchObject({ stdout: 'early\nlate\n', exitCode: 5 })
})

test('a command that ended with nobody attached keeps its exit code and the tail of its output', async () => {
  const { pid, disconnect } = await raw.start(['sh', '-c', 'seq 5000000; exit 9'])
  disconnect()
  await until(async () => !(await isListed(pid)))
  const { exitCode, stdout } = await settled((await sandbox.commands.connect(pid)).wait())
  expect([exitCode, stdout.slice(-16)]).toEqual([9, '4999999\n5000000\n'])
  expect(stdout.length).toBeWithin(limits.retainedOutput, 2 * limits.retainedOutput)
})

test('streamed input reaches a process, chosen by its tag, as it is sent', async () => {
  const cat = await raw.stream('process.Process/Start', { process: { cmd: 'cat' }, tag: 'echoer' })
  await cat.messages.next()
  const input = raw.begin('POST', '/process.Process/StreamInput', STREAM_TYPE)
  input.write(envelope({ start: { process: { tag: 'echoer' } } }))
  for (const word of ['one', 'two']) {
    input.write(Buffer.concat([envelope({ keepalive: {} }), envelope({ data: { input: { stdin: btoa(word) } } })]))
    expect(`${outputOf([(await cat.messages.next()).value])}`).toBe(word)
  }
  expect(await Array.fromAsync(messagesIn(await responseTo(input.end())))).toEqual([{}, {}])
  await raw.call('process.Process/CloseStdin', { process: { tag: 'echoer' } })
  expect((await Array.fromAsync(cat.messages)).at(-2)?.event?.end?.exitCode).toBe(0)
})

test('input that a process cannot take is refused, and never left hanging', async () => {
  const deaf = await sandbox.commands.run('sleep 300', { background: true })
  expect((await failure(sandbox.commands.sendStdin(deaf.pid, 'x'))).message).toContain('was not enabled')
  await deaf.kill()
  const brief = await sandbox.commands.run('head -c 1', { background: true, stdin: true })
  expect((await failure(sandbox.commands.sendStdin(brief.pid, 'x'.repeat(4_000_000)))).message).toContain('closed')
})

test('killing the sandbox ends its command, terminal and watch with errors', async () => {
  const doomed = await server.create()
  const command = await doomed.commands.run('sleep 300', { background: true, timeoutMs: 0 })
  const terminal = await doomed.pty.create({ cols: 80, rows: 24, onData() {}, timeoutMs: 0 })
  const watchEnd = Promise.withResolvers<Error | undefined>()
  await doomed.files.watchDir('/tmp', () => {}, { onExit: watchEnd.resolve, timeoutMs: 0 })
  const ends = Promise.all([failure(command.wait()), failure(terminal.wait()), watchEnd.promise])
  await doomed.kill()
  for (const error of await ends) expect(error).toBeInstanceOf(TimeoutError)
})

test('the base template has what programs written for E2B expect', async () => {
  expect(await sh(sandbox, 'umask; stat -c %U:%G ~; git daemon -h 2>&1 | head -c 17')).toBe(
    '0022\nuser:user\nusage: git daemon',
  )
  const python = `import os, ssl, ensurepip, venv
open("x", "w"); os.setxattr("x", "user.a", b"kept")
print(os.getxattr("x", "user.a"), ssl.create_default_context().cert_store_stats()["x509_ca"] > 100)`
  expect(await sh(sandbox, `python -c '${python}'`)).toBe("b'kept' True")
  expect(await sh(sandbox, 'python3 -m venv --without-pip v && v/bin/python -V && pip -V')).toMatch(/^Python 3.*\npip /)
})

test('apt installs a package in the base template', async () => {
  await sandbox.files.write([
    { path: 'p/DEBIAN/control', data: 'Package: p\nVersion: 1\nArchitecture: all\nMaintainer: m\nDescription: d\n' },
    { path: 'p/usr/share/doc/p/note', data: 'installed' },
  ])
  await sh(sandbox, 'dpkg-deb --root-owner-group -b p /tmp/p.deb && sudo apt-get install -y /tmp/p.deb')
  expect(await sandbox.files.read('/usr/share/doc/p/note')).toBe('installed')
})
