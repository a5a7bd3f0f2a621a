import { afterAll, expect, test } from 'bun:test'
import { mkdtempSync, readdirSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { DataFolder } from '../../src/cli/data-folder.ts'
import { launch } from '../support/cli.ts'
import { Server } from '../support/server.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-npm-'))
afterAll(() => rmSync(folder, { recursive: true }))

const NPM_START = ['npm', '--prefix', join(import.meta.dir, '../..'), '--no-update-notifier', 'start', '--']

test.each([
  ['SIGTERM to npm alone', (pid: number) => process.kill(pid, 'SIGTERM')],
  ['Ctrl-C, which reaches npm and Berth both', (pid: number) => process.kill(-pid, 'SIGINT')],
])('`npm start` takes a relative folder from where the user stood, and pauses everything on %s', async (_, stop) => {
  const server = new Server(['--workers', '1'], join(folder, 'here/data'))
  await using npm = launch([...NPM_START, '--data-dir', 'here/data', '--port', '0', ...server.flags], { cwd: folder })
  await npm.prints('Berth is serving')
  const { url = '', apiKey: key = '' } = (await new DataFolder(server.dataDir).readEnv()) ?? {}
  await Object.assign(server, { url, key }).healthy()
  const sandbox = await server.create()
  await sandbox.files.write('note', 'kept')
  expect(server.guests()).toHaveLength(1)

  stop(npm.pid)
  expect(await npm.exit).toBe(0)
  expect([server.leaks(), readdirSync(join(server.dataDir, 'run'))]).toEqual([[], ['lock']])
  await server.start()
  expect(await sandbox.files.read('note').finally(() => server.close())).toBe('kept')
})
