import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { type AddressInfo, createServer } from 'node:net'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import { berth, expectMistake, launch } from '../support/cli.ts'
import { BERTH, Server } from '../support/server.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-mistakes-'))
const data = join(folder, 'data')
afterAll(() => rmSync(folder, { recursive: true }))

const up = (...flags: string[]) => berth(['up', '--data-dir', data, '--port', '0', ...flags], { cwd: folder })

// 192.0.2.0/24 is kept for documentation: should a guard fail, there is no such address here to listen on.
test.each([
  ['--prot 80', 'Did you mean --port?'],
  ['--port http', 'a whole number from 0 to 65535'],
  ['--port 65536', 'a whole number from 0 to 65535'],
  ['--workers -1', 'a whole number from 0 to 64'],
  ['--workers', 'argument missing'],
  ['--data-dir=', 'It must be a path'],
  ['--cluster-listen 7000', 'It must be HOST:PORT'],
  ['--cluster-listen 127.0.0.1:99999', 'It must be HOST:PORT'],
  ['--public-url berth.example.com', 'It must be like https://'],
  ['now', 'too many arguments'],
  ['--host 192.0.2.1', 'not a loopback address'],
  ['--host 127.0.0.1.1', 'not a loopback address'],
  ['--host 192.0.2.1 --behind-proxy', 'needs --public-url, and either'],
  ['--host 192.0.2.1 --public-url https://berth.example.com', 'needs --public-url, and either'],
])('refuses `berth up %s` before it touches anything', async (flags, what) => {
  await expectMistake(up(...flags.split(' ')), what)
  expect(readdirSync(folder)).toEqual([])
})

test('suggests the command that was meant', () => expectMistake(berth(['docter']), 'Did you mean doctor?'))

const SETTINGS = {
  BERTH_DATABASE_URL: 'postgres://berth:hidden@127.0.0.1:1/berth',
  BERTH_MASTER_KEY: 'm'.repeat(32),
  BERTH_OPERATOR_KEY: `e2b_${'0'.repeat(40)}`,
  BERTH_JOIN_TOKEN: 'j'.repeat(32),
}

test.each([
  ...Object.keys(SETTINGS).map((name) => [{ [name]: '' }, `set ${name}:`]),
  [{ BERTH_DATABASE_URL: 'mysql://host/berth' }, 'set BERTH_DATABASE_URL to a URL'],
  [{ BERTH_JOIN_TOKEN: 'short' }, 'set BERTH_JOIN_TOKEN to 32 characters or more'],
  [{ BERTH_OPERATOR_KEY: 'key' }, 'BERTH_OPERATOR_KEY must be'],
  [{}, 'cannot reach PostgreSQL at 127.0.0.1:1/berth: '],
])('`berth control` names a bad setting: %j', async (change, what) => {
  const env = { ...process.env, ...SETTINGS, ...change }
  const run = berth(['control', '--port', '0', '--cluster-listen', '127.0.0.1:0'], { env })
  await expectMistake(run, what)
  expect(run.output).not.toContain('hidden')
})

test('`berth worker` names a bad setting', async () => {
  const worker = (name: string, listen: string) =>
    berth(['worker', name, '--data-dir', data, '--control', '127.0.0.1:1', '--listen', listen])
  await expectMistake(worker('w3', '127.0.0.1:0'), 'set BERTH_JOIN_TOKEN')
  await expectMistake(worker('w3', '0.0.0.0:7482'), 'an address that other machines can dial')
  await expectMistake(worker('../w3', '127.0.0.1:0'), 'lower-case letters')
})

test('refuses a data folder that is a file', async () => {
  writeFileSync(join(folder, 'file'), '')
  await expectMistake(up('--data-dir', 'file'), `cannot keep data in ${join(folder, 'file')}`)
})

test('refuses a --runsc that is missing, is something else, or is too old', async () => {
  writeFileSync(join(folder, 'old'), '#!/bin/sh\necho runsc version release-20221219.0', { mode: 0o755 })
  await expectMistake(up('--runsc', 'absent'), 'absent is not a runsc')
  await expectMistake(up('--runsc', '/bin/true'), 'true is not a runsc')
  await expectMistake(up('--runsc', 'old'), 'is gVisor 20221219, and Berth needs 20240729 or later')
})

test('refuses a data folder on a file system that forbids programs', async () => {
  const script = 'mkdir noexec && mount --bind noexec noexec && mount -o remount,bind,noexec noexec && exec "$@"'
  const command = ['unshare', '--mount', 'sh', '-c', script, 'sh', BERTH, 'up', '--data-dir', 'noexec', '--port', '0']
  await expectMistake(launch(command, { cwd: folder }), 'programs cannot run from')
})

test('names a damaged key file, and does not replace it', async () => {
  const secrets = join(folder, 'damaged/control/master-key.json')
  mkdirSync(dirname(secrets), { recursive: true })
  writeFileSync(secrets, '{}')
  await expectMistake(up('--data-dir', 'damaged'), `cannot use ${secrets}`)
  expect(readFileSync(secrets, 'utf8')).toBe('{}')
})

test('a start that fails late says why, leaves nothing running, and the next one works', async () => {
  const server = new Server([], data)
  const expectNothingLeft = () => expect([server.leaks(), readdirSync(join(data, 'run'))]).toEqual([[], ['lock']])
  await using squatter = createServer()
  await once(squatter.listen(0, '127.0.0.1'), 'listening')
  const { port } = squatter.address() as AddressInfo

  await expectMistake(up('--port', String(port)), `port ${port} is in use; pass another with --port`)
  const joinable = { cwd: folder, env: { ...process.env, BERTH_JOIN_TOKEN: SETTINGS.BERTH_JOIN_TOKEN } }
  await expectMistake(
    berth(['up', '--data-dir', data, '--port', '0', '--cluster-listen', `127.0.0.1:${port}`], joinable),
    'the port is in use',
  )
  const proxied = ['--behind-proxy', '--public-url', 'https://berth.example.com']
  await expectMistake(up('--host', '192.0.2.1', ...proxied), '192.0.2.1 is not an address of this machine')
  expectNothingLeft()
  expect(existsSync(join(data, 'env'))).toBe(false)

  const obstacle = join(data, 'workers/w2/lock')
  mkdirSync(obstacle, { recursive: true })
  await expectMistake(up(), obstacle)
  expectNothingLeft()
  rmSync(obstacle, { recursive: true })
  await (await server.start()).close()
})
