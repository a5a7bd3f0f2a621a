import { afterAll, expect, test } from 'bun:test'
import { agentDescriptors, isRunning, outcome, RawClient, settled, sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { Terminal } from '../support/terminal.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })

test("sudo runs a command as root on the caller's own streams, and passes on its exit code", async () => {
  const before = await agentDescriptors(sandbox)
  expect(await outcome(sandbox, `echo in | sudo sh -c 'id -u; cat; echo err >&2; exit 42'`)).toMatchObject({
    stdout: '0\nin\n',
    stderr: 'err\n',
    exitCode: 42,
  })
  expect(await sh(sandbox, 'head -c 8M /dev/zero | sudo tee /etc/big | wc -c; sudo yes | head -1')).toBe('8388608\ny')
  expect(await sh(sandbox, 'printf "a\\nb\\n" | { sudo true; cat; }')).toBe('a\nb')
  await until(async () => (await agentDescriptors(sandbox)) === before)
})

test('arguments and the working directory pass through byte for byte', async () => {
  const command = String.raw`cd /tmp; sudo printf '[%s]' '' -- -u 'a b' é $'\xff' --version | od -An -c | tr -d ' \n'`
  expect(await sh(sandbox, `${command}; sudo pwd`)).toBe('[][--][-u][ab][303251][377][--version]/tmp')
})

test('a script with no #! line is run by the shell', async () => {
  expect(await sh(sandbox, `echo 'echo "$USER $1"' >plain; chmod +x plain; sudo ./plain word`)).toBe('root word')
})

test('-u and -g choose the user and group', async () => {
  expect(await sh(sandbox, 'sudo -u nobody id -un; sudo -u "#1000" -g daemon id -gn')).toBe('nobody\ndaemon')
  expect(await sh(sandbox, "sudo -u user sh -c 'id -un; pwd -P'", { user: 'root' })).toBe('user\n/root')
})

test('the environment is reset, unless -E or an assignment says otherwise', async () => {
  const show = `sh -c 'echo "$KEPT,$HOME,$USER,$SUDO_USER"'`
  const lines = await sh(sandbox, `sudo ${show}; sudo -E ${show}; sudo -EH ${show}; sudo KEPT=2 ${show}`, {
    envs: { KEPT: '1' },
  })
  expect(lines.split('\n')).toEqual([
    ',/root,root,user',
    '1,/home/user,root,user',
    '1,/root,root,user',
    '2,/root,root,user',
  ])
})

test('a Bun project in the working directory does not disturb sudo', async () => {
  await sandbox.files.write('/tmp/project/bunfig.toml', 'preload = ["./missing.ts"]')
  await sandbox.files.write('/tmp/project/.env', 'LEAKED=1')
  expect(await sh(sandbox, `sudo -E sh -c 'echo "[$LEAKED]"'`, { cwd: '/tmp/project' })).toBe('[]')
})

test('-i runs a login shell in the home, and -s a plain one where the caller is', async () => {
  expect(await sh(sandbox, `sudo -i echo '$0' '$PWD' 'a;b'; sudo -s echo '$PWD'; echo 'id -u' | sudo -s`)).toBe(
    '-bash /root a;b\n/home/user\n0',
  )
})

test.each([
  ['sudo -u nobody sudo true', 'nobody is not in the sudo group'],
  ['sudo no-such-program', 'no-such-program: command not found'],
  ['sudo -u nemo true', 'no user named "nemo"'],
  ['sudo --chroot=/ true', 'option --chroot is not supported'],
  ['sudo', 'usage: sudo'],
])('`%s` is refused with the reason', async (command, reason) => {
  expect(await outcome(sandbox, command)).toMatchObject({ exitCode: 1, stderr: expect.stringContaining(reason) })
})

test('a signal to sudo reaches its command, and a death by signal shows in the status', async () => {
  const script = `sudo bash -c 'trap "exit 3" TERM; touch /tmp/trapping; read' <&0 &
    until [ -e /tmp/trapping ]; do sleep 0.05; done; kill $!; wait $!; echo $?; sudo sh -c 'kill -9 $$'; echo $?`
  expect(await sh(sandbox, script, { stdin: true })).toBe('3\n137')
})

test.each([
  ['SIGNAL_SIGKILL', 3001],
  ['SIGNAL_SIGTERM', 3002],
])('%s to a command ends what it runs under sudo', async (signal, seconds) => {
  const shell = await sandbox.commands.run(`sudo sh -c 'sleep ${seconds} & wait'; :`, { background: true })
  await until(() => isRunning(sandbox, `sleep ${seconds}`))
  await new RawClient(server, sandbox).call('process.Process/SendSignal', { process: { pid: shell.pid }, signal })
  await settled(shell.wait())
  await until(async () => !(await isRunning(sandbox, `sleep ${seconds}`)))
})

test('in a terminal, sudo gives a root shell with a size, Ctrl-C and job control, and then gives it back', async () => {
  const terminal = await Terminal.open(sandbox)
  const modes = /[\da-f]+(:[\da-f]+){10,}/
  const before = modes.exec(await terminal.run('stty -g'))?.[0]
  expect(await terminal.run('sudo -i')).toContain('root@berth')
  await sandbox.pty.resize(terminal.handle.pid, { cols: 120, rows: 40 })
  await until(async () => (await terminal.run('stty size')).includes('40 120'))
  await terminal.type('sleep 3003\r')
  await until(() => isRunning(sandbox, 'sleep 3003'))
  await terminal.type('\x1a')
  expect(await terminal.prompt()).toContain('Stopped')
  await terminal.type('kill -9 %1; wait; sleep 3004\r')
  await until(() => isRunning(sandbox, 'sleep 3004'))
  await terminal.type('\x03')
  expect(await terminal.prompt()).toContain('root@berth')
  expect(await terminal.run('exit 4')).toContain('user@berth')
  expect(await terminal.run('echo status=$?; stty -g')).toContain(`status=4\r\n${before}`)
})

test('in a terminal, sudo shows all its output, and Ctrl-C ends it in a pipeline too', async () => {
  const terminal = await Terminal.open(sandbox)
  expect(await terminal.run('sudo seq 30000')).toMatch(/29999\s+30000\s/)
  expect(await terminal.run(`python -c 'import os; print("blocking", os.get_blocking(0))'`)).toContain('blocking True')
  await terminal.type('sudo sleep 3005 | cat\r')
  await until(() => isRunning(sandbox, 'sleep 3005'))
  await terminal.type('\x03')
  await until(async () => !(await isRunning(sandbox, 'sleep 3005')))
})

test('in a terminal, a command under sudo can read what is typed while its output is piped', async () => {
  const terminal = await Terminal.open(sandbox)
  await terminal.type('sudo head -1 | tr a-z A-Z\r')
  await until(() => isRunning(sandbox, 'head -1'))
  expect(await terminal.run('typed')).toContain('TYPED')
})
