import { createHash } from 'node:crypto'
import { createReadStream, existsSync, readdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { Sandbox, type SandboxOpts } from '@e2b/code-interpreter'
import { PYTHON_PACKAGES } from '../../src/builds/code-interpreter.ts'
import { DEFAULT_CACHE_FOLDER } from '../../src/cli/setup/provision.ts'
import { meet } from '../../src/cli/setup/requirements.ts'
import { run } from '../../src/common/run.ts'
import { Lab } from './egress-lab.ts'

const CLIENTS = ['e2b==2.68.0', 'e2b-code-interpreter==2.11.16']
const FOR_THE_BASE_TEMPLATE = [
  '--python-version=3.13',
  ...['manylinux_2_28_x86_64', 'manylinux2014_x86_64'].map((platform) => `--platform=${platform}`),
]

const digest = createHash('sha256')
  .update([...CLIENTS, ...PYTHON_PACKAGES].join())
  .digest('hex')
const FOLDER = join(process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER, `test-python-${digest.slice(0, 16)}`)
const [WHEELS, VENV, DONE] = ['wheels', 'venv', 'done'].map((name) => join(FOLDER, name))

/** Has E2B's Python clients. */
export const CLIENT_PYTHON = join(VENV, 'bin/python')

/** Call it before entering the lab, which has no way out. */
export async function fetchPythonPackages(say = console.log): Promise<void> {
  if (existsSync(DONE)) return
  const problem = await run(['python3', '-c', 'import ensurepip']).then(
    () => undefined,
    () => 'not installed',
  )
  await meet([{ need: 'Python with venv', package: 'python3-venv', problem }], say)
  say(`Fetching Python packages into ${FOLDER}, once`)
  await run(['python3', '-m', 'venv', '--clear', VENV])
  const pip = [CLIENT_PYTHON, '-m', 'pip']
  await run([...pip, 'install', ...CLIENTS])
  const exactly = ['--no-deps', '--only-binary=:all:', ...FOR_THE_BASE_TEMPLATE, ...PYTHON_PACKAGES]
  await run([...pip, 'download', '--dest', WHEELS, ...exactly])
  writeFileSync(DONE, '')
}

/** A Berth in the lab, with a mock package index. That answers once `index.opened` has settled. */
export async function startInterpreterLab() {
  const index: { opened?: Promise<unknown> } = {}
  const lab = await Lab.start()
  const wheels = readdirSync(WHEELS)
  await lab.http(async (request, response) => {
    await index.opened
    const [, area, name = ''] = (request.url ?? '').split('/')
    const links = wheels
      .filter((wheel) => wheel.startsWith(`${name.replaceAll('-', '_')}-`))
      .map((wheel) => `<a href="/wheels/${wheel}">${wheel}</a>`)
    if (area === 'wheels' && wheels.includes(name)) createReadStream(join(WHEELS, name)).pipe(response)
    else response.writeHead(200, { 'content-type': 'text/html' }).end(links.join('\n'))
  }, 80)
  const server = await lab.startServer('--workers', '2', '--pip-index-url', 'http://a.test/simple')
  const close = () => server.close().finally(() => lab.close())
  const create = (options: SandboxOpts = {}) => Sandbox.create({ ...server.client, timeoutMs: 3_600_000, ...options })
  /** Returns once `code-interpreter-v1` is built. */
  const prepare = async () => (await create({ requestTimeoutMs: 600_000, retries: 10 })).kill()
  return { server, index, create, prepare, close }
}
