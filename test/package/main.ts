import { afterAll, expect, setDefaultTimeout, test } from 'bun:test'
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { meet, tool } from '../../src/cli/setup/requirements.ts'
import { shellQuote } from '../../src/common/shell.ts'
import { Agent } from '../support/mcp.ts'
import { until } from '../support/until.ts'
import { CHECKOUT, Newcomer } from './newcomer.ts'

setDefaultTimeout(600_000)
await meet([tool('git', 'git'), tool('curl', 'curl')], console.log)
const user = await Newcomer.arrive()
afterAll(() => rmSync(user.home, { recursive: true }))

const read = (path: string) => readFileSync(join(CHECKOUT, path), 'utf8')
const blocksIn = (page: string, language: string) =>
  [...read(page).matchAll(new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\``, 'gms'))].map(([, code = '']) => code)

const WITH_VARIABLES = 'eval "$(berth env)"\n'
const UNINSTALL = /^.*npm uninstall.*/m.exec(read('docs/install.md'))?.[0] as string

/** What each prints. `npm run test:interpreter` runs the spreadsheet's, as it has that template. */
const EXAMPLES = {
  'fork.mjs': /apple fig pear\n.*: pear fig\n.*: pear apple fig\n/,
  'move.mjs': /generation 2\n.* 42\n/,
  'web-server.sh': /^Hello from a sandbox$/m,
}

test("the README's commands install the tarball globally, and they and the examples work as written", async () => {
  // The checkout's own scripts are what CI runs, this among them.
  const [install = '', ...others] = blocksIn('README.md', 'sh').filter((block) => !block.startsWith('npm start'))
  {
    await using berth = await user.serves(install)
    const printed = await user.types(others.join(''))
    expect(printed).toMatch(/^42$.*\/dashboard\/.*^still here$/ms)

    const [program = ''] = blocksIn('README.md', 'js')
    expect(await user.types(`${WITH_VARIABLES}bin/bun -e ${shellQuote(program)}`, CHECKOUT)).toBe('5050\n\n')

    const { command, args, env } = JSON.parse(blocksIn('README.md', 'json').join()).mcpServers.berth
    const given = Object.fromEntries(Object.keys(env).map((name) => [name, berth.variables[name]]))
    await using agent = await Agent.overStdio({ ...given, PATH: user.env.PATH }, command, args)
    const sandbox = await agent.make()
    expect(await agent.ask('run_command', { sandbox, command: 'whoami' })).toStartWith('user\n')
    await agent.ask('remove_sandbox', { sandbox })

    const examples = readdirSync(join(CHECKOUT, 'examples')).filter((name) => !/^(spreadsheet|sales)\./.test(name))
    expect(examples.sort()).toEqual(Object.keys(EXAMPLES))
    for (const [name, expected] of Object.entries(EXAMPLES)) {
      const [, howToRun] = /^(?:\/\/|#) {3}(.*)/m.exec(read(`examples/${name}`)) ?? []
      expect(await user.types(WITH_VARIABLES + howToRun, CHECKOUT)).toMatch(expected)
    }
  }
  const installed = join(user.prefix, 'lib/node_modules/berth')
  expect(readdirSync(installed).sort().join(' ')).toBe(
    'LICENSE README.md bin node_modules package.json src tsconfig.json web',
  )
  await user.types(UNINSTALL)
  expect([installed, join(user.prefix, 'bin/berth')].filter(existsSync)).toEqual([])
})

const TARBALL = `"${user.clone}/$(cd ${user.clone} && npm pack --silent)"`
const GIT_URL = `git+file://${user.clone}`

test.each([
  ['the tarball', 'in a project', TARBALL],
  ['a git URL', 'in a project', GIT_URL],
  ['a git URL', 'globally', `--global ${GIT_URL}`],
])('%s, installed %s, serves a user who is not root, and writes nothing to its folder', async (_, where, source) => {
  const project = join(user.home, 'project')
  rmSync(project, { recursive: true, force: true })
  mkdirSync(project)
  // None of a project's own settings may reach Berth. The tsconfig.json that it ships is what keeps these paths out.
  writeFileSync(join(project, 'package.json'), '{}')
  writeFileSync(join(project, 'bunfig.toml'), 'preload = ["./absent.js"]')
  writeFileSync(join(project, 'tsconfig.json'), '{"compilerOptions": {"jsx": "react", "paths": {"zod": ["./zod.js"]}}}')
  writeFileSync(join(project, 'zod.js'), 'throw new Error("the project\'s paths were used")')
  await user.types(`npm install ${source}`, project)
  const command = where === 'globally' ? 'berth' : 'node_modules/.bin/berth'
  const files = () => user.types(`find . ${user.prefix} -printf '%p %T@\\n' | sort | sha256sum`, project)
  const before = await files()
  {
    await using berth = await user.serves(`${command} up --workers 1`, project)
    const asNobody = `setpriv --reuid=65534 --regid=65534 --clear-groups ${command}`
    expect(await user.types(`eval "$(${command} env)"; ${asNobody} run whoami`, project)).toBe('user\n')
    await until(async () => (await fetch(`${berth.variables.E2B_API_URL}/dashboard/main.js`)).ok)
  }
  expect(await files()).toBe(before)
})
