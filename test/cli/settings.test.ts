import { afterAll, expect, test } from 'bun:test'
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import type { Command } from 'commander'
import { misspeltVariables, resolveSettings } from '../../src/cli/config/resolve.ts'
import { SECRET_KEYS, settings } from '../../src/cli/config/settings.ts'
import { programFor } from '../../src/cli/program.ts'
import { berth, expectMistake } from '../support/cli.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-settings-'))
const config = join(folder, 'berth.toml')
afterAll(() => rmSync(folder, { recursive: true }))

const DOCS = readFileSync(join(import.meta.dir, '../../docs/cli.md'), 'utf8')

/** What `berth up` would be given. */
async function resolved(file: string | Buffer, env: Record<string, string> = {}, ...flags: string[]) {
  writeFileSync(config, file)
  const up = (await programFor('up')).commands.find((command) => command.name() === 'up') as Command
  up.parseOptions(flags)
  return resolveSettings('up', up.opts(), { BERTH_CONFIG: config, ...env })
}

test('a flag overrides a variable, that the file, and that the default', async () => {
  const file = 'port = 1\nworkers = 1\ncpus = 1\nbehind-proxy = true\nprivate-ports = true\ndns-server = "127.0.0.1"'
  const env = { BERTH_PORT: '2', BERTH_WORKERS: '0', BERTH_CPUS: '', BERTH_PRIVATE_PORTS: 'false' }
  expect(await resolved(file, env, '--port', '3', '--no-behind-proxy')).toMatchObject({
    ...{ port: 3, workers: 0, cpus: 1, memoryMib: 1024 },
    ...{ behindProxy: false, privatePorts: false, dnsServer: ['127.0.0.1'] },
  })
})

test('a list comes whole from one source', async () => {
  const [file, env] = ['egress-open = ["10.1.0.0/16", "10.2.0.0/16"]', { BERTH_EGRESS_OPEN: '10.3.0.1, 10.3.0.2' }]
  const flags = ['--egress-open', '10.4.0.1', '--egress-open', '10.4.0.2']
  expect((await resolved(file)).egressOpen).toEqual(['10.1.0.0/16', '10.2.0.0/16'])
  expect((await resolved(file, env)).egressOpen).toEqual(['10.3.0.1', '10.3.0.2'])
  expect((await resolved(file, env, ...flags)).egressOpen).toEqual(['10.4.0.1', '10.4.0.2'])
})

test("a file saved on Windows is read, and its relative paths start at the file's folder", async () => {
  const file = '\ufeff# mine\r\nport = "80" # quoted\r\ndata-dir = "dätä"\r\ndisk-mib = 20_000'
  expect(await resolved(file)).toMatchObject({ port: 80, dataDir: join(folder, 'dätä'), diskMib: 20_000 })
})

test.each([
  ['prot = 80', 'prot is no setting. Did you mean port?'],
  ['data_dir = "d"', 'Did you mean data-dir?'],
  ['BERTH_LOG_LEVEL = "info"', 'Did you mean log-level?'],
  ['join-token = "t"', 'Secrets are variables, such as BERTH_JOIN_TOKEN'],
  ['listen = "a:1"', 'listen is a setting of `berth worker`, and not of `berth up`'],
  ['[server]\nport = 80', '[server] is a table'],
  ['port = 80\nport = 81', 'line 2'],
  ['port: 80', 'It must be TOML'],
  ['port = 8.5', 'port is invalid. It must be a whole number'],
  ['port = [80]', 'port is invalid'],
  ['data-dir = true', 'data-dir is invalid'],
  ['private-ports = "maybe"', 'It must be true or false'],
  [Buffer.from('\ufeffport = 80', 'utf16le'), 'save it as UTF-8'],
])('refuses the file %j, whatever overrides it', (file, what) =>
  expect(resolved(file, { BERTH_PORT: '1' })).rejects.toThrow(what),
)

test('names a bad variable but not its value, and warns of one that is nearly a setting', async () => {
  const failure = await resolved('', { BERTH_UPSTREAM_PROXY: 'ftp://user:hidden@proxy' }).catch(String)
  expect(failure).toContain('BERTH_UPSTREAM_PROXY is invalid')
  expect(failure).not.toContain('hidden')
  expect(misspeltVariables({ BERTH_WORKER: '1', BERTH_SERVICE_HOST: 'h', BERTH_JOIN_TOKEN: 't' })).toEqual([
    'BERTH_WORKER is no setting. Did you mean BERTH_WORKERS?',
  ])
})

test('a command takes what it needs from --config, and names what is still missing', async () => {
  writeFileSync(config, 'control = ["127.0.0.1:1"]')
  await expectMistake(berth(['worker', '--config', config]), 'needs --listen <host:port>, or BERTH_LISTEN')
})

test('no secret is a setting', () => {
  expect(settings.filter(({ key }) => SECRET_KEYS.includes(key))).toEqual([])
})

test("the manual's table has each setting, as the schema has it", () => {
  const rows = settings.map(({ key, value, commands, about, default: usual, isList, neededBy }) => {
    const notes = `${isList ? '; a list' : ''}${neededBy ? `; \`${neededBy}\` needs it` : ''}`
    return `| \`${[key, value].join(' ').trim()}\` | ${commands.join(', ')} | ${usual ?? ''} | ${about}${notes} |`
  })
  expect(DOCS.split('\n## Settings\n')[1]?.match(/^\| `.*/gm)).toEqual(rows)
})

test('each command has examples in its help, and a line in the manual', async () => {
  const leaves = (command: Command): Command[] =>
    command.commands.length ? command.commands.flatMap(leaves) : [command]
  for (const command of leaves(await programFor())) {
    const name = `${command.parent?.parent ? `${command.parent.name()} ` : ''}${command.name()}`
    let help = ''
    command.configureOutput({ writeOut: (text) => (help += text) }).outputHelp()
    expect(help.split('\nExamples:\n')[1]).toContain(`berth ${name}`)
    expect(DOCS).toMatch(new RegExp(`^\\| [^|]*\`${name}[ \`]`, 'm'))
  }
})
