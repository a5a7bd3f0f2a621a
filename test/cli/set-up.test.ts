import { afterAll, beforeAll, expect, test } from 'bun:test'
import { existsSync, mkdirSync, mkdtempSync, readdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { BuildCache } from '../../src/cli/setup/build-cache.ts'
import { DEFAULT_CACHE_FOLDER } from '../../src/cli/setup/provision.ts'
import { berth } from '../support/cli.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-set-up-'))
const [cache, data, tools] = ['cache', 'data', 'tools'].map((name) => join(folder, name)) as [string, string, string]
const flags = ['--cache-dir', cache, '--workers', '1']

beforeAll(() => mkdirSync(tools))
afterAll(() => rmSync(folder, { recursive: true }))

/** Starts on an empty cache, with a script in place of the tool that would download Debian. */
function upWithBootstrap(script: string) {
  const leavesFiles = 'for root; do :; done; mkdir -p "$root/usr"'
  writeFileSync(join(tools, 'mmdebstrap'), `#!/bin/sh\n${leavesFiles}\n${script}\n`, { mode: 0o755 })
  const env = { ...process.env, PATH: `${tools}:${process.env.PATH}` }
  return berth(['up', '--data-dir', data, '--port', '0', ...flags], { env })
}

const unfinished = () => readdirSync(cache).filter((name) => /scratch-|partial-/.test(name))
const isBootstrapping = () => new Server([], folder).leaks().some((line) => line.includes('mmdebstrap'))

test('a build that fails quotes its tool, and leaves nothing unfinished', async () => {
  await using run = upWithBootstrap('echo "E: no route to the mirror" >&2; exit 1')
  expect(await run.exit).toBe(1)
  expect(run.output).toEndWith(' failed:\nE: no route to the mirror\n')
  expect(unfinished()).toEqual([])
})

test.each([
  ['Ctrl-C', (pid: number) => process.kill(-pid, 'SIGINT')],
  ['SIGTERM', (pid: number) => process.kill(pid, 'SIGTERM')],
  ['SIGKILL', (pid: number) => process.kill(pid, 'SIGKILL')],
])('%s during a build ends its tools too', async (_, interrupt) => {
  await using run = upWithBootstrap(`touch '${folder}/building'; sleep 100`)
  await until(() => readdirSync(folder).includes('building'))
  rmSync(join(folder, 'building'))
  expect(isBootstrapping()).toBe(true)
  interrupt(run.pid)
  await run.exit
  await until(() => !isBootstrapping())
})

test('the next set-up clears away what those left, and serves', async () => {
  expect(unfinished()).not.toEqual([])
  // The machine's own cache stands in for the minute of downloading.
  const built = process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER
  const missing = readdirSync(built).filter((name) => /^(recipe-)?\w{64}$/.test(name) && !existsSync(join(cache, name)))
  for (const name of missing) symlinkSync(join(built, name), join(cache, name))
  const server = await new Server(flags, data).start()
  const sandbox = await server.create()
  expect((await sandbox.commands.run('echo up').finally(() => server.close())).stdout).toBe('up\n')
  expect(unfinished()).toEqual([])
})

test('two set-ups at once take turns, and build each thing once', async () => {
  const said: string[] = []
  let builds = 0
  const setUp = async () => {
    using turn = await BuildCache.open(cache, (line) => said.push(line))
    return await turn.get(['slow'], async (into) => {
      builds++
      await until(() => said.length > 0)
      writeFileSync(join(into, 'file'), 'built')
    })
  }
  const [first, second] = await Promise.all([setUp(), setUp()])
  expect([builds, second, said]).toEqual([1, first, [`Waiting for another set-up to finish with ${cache}`]])
})
