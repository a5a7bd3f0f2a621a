import { afterAll, beforeAll, describe, expect, test } from 'bun:test'
import { execFileSync } from 'node:child_process'
import { mkdirSync, mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { parseEnv } from 'node:util'
import { DataFolder } from '../../src/cli/data-folder.ts'
import { generateApiKey } from '../../src/control/api-keys.ts'
import { berth, expectMistake } from '../support/cli.ts'
import { Server } from '../support/server.ts'

/** Mode 0700, so no uid but root's can reach what lies below. */
const parent = mkdtempSync(join(tmpdir(), 'berth-folders-'))
afterAll(() => rmSync(parent, { recursive: true }))

/** Commands and a move use every socket, mount and file that a path goes into. */
async function expectWorks(server: Server): Promise<void> {
  const sandbox = await server.create()
  await sandbox.files.write('note', 'kept')
  await server.move(sandbox)
  expect((await sandbox.commands.run('cat note')).stdout).toBe('kept')
}

describe('a folder with spaces, quotes and commas, that other uids cannot traverse, under a strict umask', () => {
  const server = new Server([], join(parent, `Zoë's "data", $HOME: 100%`))
  const envFile = join(server.dataDir, 'env')

  beforeAll(async () => {
    const umask = process.umask(0o077)
    const started = server.start()
    process.umask(umask)
    await started
  })
  afterAll(() => server.close())

  test('runs sandboxes', () => expectWorks(server))

  test('has an env file, for root alone, that sets all five variables', () => {
    expect(statSync(envFile)).toMatchObject({ mode: 0o100600, uid: 0 })
    expect(server.url).toMatch(/^http:\/\/127\.0\.0\.1:\d+$/)
    expect(readFileSync(envFile, 'utf8').split('\n')).toEqual([
      ...['API', 'SANDBOX', 'VOLUME_API'].map((name) => `export E2B_${name}_URL=${server.url}`),
      `export E2B_DOMAIN=localhost:${new URL(server.url).port}`,
      expect.stringMatching(/^export E2B_API_KEY=e2b_[0-9a-f]{40}$/),
      '',
    ])
  })

  test('prints a line that a shell can run to load that file, and never the key', () => {
    const line = /^ +(\. .*)$/m.exec(server.output)?.[1]
    expect(execFileSync('sh', ['-c', `${line}; printenv E2B_API_KEY`], { encoding: 'utf8' })).toBe(`${server.key}\n`)
    expect(server.output).not.toContain(server.key)
  })

  test('refuses a second `berth up`, and the first serves on', async () => {
    const before = readFileSync(envFile)
    await expectMistake(berth(['up', '--data-dir', server.dataDir, '--port', '0']), 'Berth is already running on')
    expect(readFileSync(envFile)).toEqual(before)
    expect((await server.api('GET', '/berth/v1/workers')).body).toMatchObject([{ state: 'ready' }, { state: 'ready' }])
  })

  test("keeps its key and sandboxes through a restart, even after its files have become someone else's", async () => {
    const { key } = server
    const sandbox = await server.create()
    await sandbox.files.write('note', 'kept')
    expect(await server.stop()).toBe(0)
    execFileSync('chown', ['-R', '1000:1000', join(server.dataDir, 'control'), envFile])
    await server.start()
    expect([server.key, await sandbox.files.read('note')]).toEqual([key, 'kept'])
  })
})

test("a folder whose path is many times longer than a socket's may be runs sandboxes", async () => {
  const server = await new Server([], join(parent, ...Array(5).fill('long'.repeat(50)))).start()
  await expectWorks(server).finally(() => server.close())
})

describe('the env file', () => {
  const data = new DataFolder(join(parent, 'env-only'))
  const apiKey = generateApiKey()
  const lines = `export E2B_API_URL=http://127.0.0.1:1\nexport E2B_API_KEY=${apiKey}\n`
  beforeAll(() => mkdirSync(data.root))

  test.each([
    ['with Windows line ends and a byte order mark', `\ufeff${lines.replaceAll('\n', '\r\n')}`],
    ['with quotes, comments and no last line end', `# mine\n${lines.replace(/=(.*)/g, '="$1" # note').trim()}`],
    ['without `export`', lines.replaceAll('export ', '')],
  ])('is read when saved again %s', async (_, text) => {
    writeFileSync(data.envFile, text)
    expect(await data.readEnv()).toEqual({ url: 'http://127.0.0.1:1', apiKey })
  })

  test.each([
    ['an empty key', lines.replace(apiKey, '')],
    ['a placeholder for a key', lines.replace(apiKey, 'changeme')],
    ['UTF-16', Buffer.from(`\ufeff${lines}`, 'utf16le')],
  ])("is refused with %s, which never becomes an operator's key", async (_, text) => {
    writeFileSync(data.envFile, text)
    await expectMistake(berth(['up', '--data-dir', data.root, '--port', '0']), 'delete the file to get a new key')
    expect(readFileSync(data.envFile)).toEqual(Buffer.from(text))
  })

  test.each([
    ['https://berth.example.com', 'berth.example.com'],
    ['https://localhost', 'localhost'],
    ['http://[::1]:7480', 'localhost:7480'],
  ])('for a server at %s names the domain %s', async (url, domain) => {
    await data.writeEnv(new URL(url), apiKey)
    expect(parseEnv(readFileSync(data.envFile, 'utf8'))).toMatchObject({ E2B_API_URL: url, E2B_DOMAIN: domain })
  })
})
