import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { mkdtempDisposable } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { KiB, MiB } from '../src/common/limits.ts'
import { CLIENT_PYTHON, fetchPythonPackages } from '../test/support/interpreter-lab.ts'
import { Agent } from '../test/support/mcp.ts'
import { BERTH, type Server } from '../test/support/server.ts'
import { LARGE_MIB, type Row, summarize, timed } from './report.ts'
import { sdk } from './sdk.ts'
import { create } from './target.ts'

const PYTHON = `
import json, sys, time
from e2b import Sandbox
sandbox = Sandbox.connect(sys.argv[1])
def times(runs, work):
    def once():
        start = time.perf_counter()
        assert work()
        return (time.perf_counter() - start) * 1000
    return [once() for _ in range(runs)]
many = [{'path': f'python/{at % 100}/{at}', 'data': 'x' * 1024} for at in range(10000)]
print(json.dumps({
    'a short command': times(100, lambda: sandbox.commands.run('echo hello').stdout == 'hello\\n'),
    'write 1 KiB': times(500, lambda: sandbox.files.write('small', 'x' * 1024)),
    'read 1 KiB': times(500, lambda: len(sandbox.files.read('small')) == 1024),
    'write 10,000 files in one call': times(3, lambda: sandbox.files.write_files(many)),
    'list them': times(3, lambda: len(sandbox.files.list('python', depth=2)) == 10100),
}))`

/** The same few jobs through each way that users have of calling Berth. */
export async function* interfaces(server: Server): AsyncGenerator<Row> {
  yield* sdk(server.client)

  const sandbox = await create(server.client)
  const id = sandbox.sandboxId
  const { apiUrl, apiKey, domain } = server.client
  const env = { E2B_API_URL: apiUrl, E2B_SANDBOX_URL: apiUrl, E2B_API_KEY: apiKey, E2B_DOMAIN: domain }
  await using folder = await mkdtempDisposable(join(tmpdir(), 'berth-bench-'))
  const shell = new Bun.$.Shell().env({ ...env, PATH: process.env.PATH }).cwd(folder.path)

  await fetchPythonPackages(console.error)
  for (const [measure, samples] of Object.entries<number[]>(await shell`${CLIENT_PYTHON} -c ${PYTHON} ${id}`.json()))
    yield summarize(`Python: ${measure}`, 'ms', samples)

  const berth = (...args: string[]) => shell`${BERTH} ${args}`.text()
  await Bun.write(join(folder.path, 'large'), randomBytes(LARGE_MIB * MiB))
  yield await timed('berth ls', 20, async () => assert.ok((await berth('ls')).includes(id)))
  yield await timed('berth exec, a short command', 20, async () =>
    assert.equal(await berth('exec', id, 'echo', 'hello'), 'hello\n'),
  )
  yield await timed(`berth cp, ${LARGE_MIB} MiB in`, 3, () => berth('cp', 'large', `${id}:large`))
  yield await timed(`berth cp, ${LARGE_MIB} MiB out`, 3, () => berth('cp', `${id}:large`, 'large'))
  yield await timed('berth cp, 10,000 files out', 3, () => berth('cp', `${id}:python`, '.'))
  yield await timed('berth cp, 10,000 files in', 3, () => berth('cp', 'python', `${id}:/tmp`))

  await using agent = await Agent.overStdio(env)
  yield await timed('MCP: a short command', 100, async () =>
    assert.match(await agent.ask('run_command', { sandbox: id, command: 'echo hello' }), /hello/),
  )
  yield await timed('MCP: read 1 KiB', 500, async () =>
    assert.equal((await agent.ask('read_file', { sandbox: id, path: 'small' })).length, KiB),
  )
  yield await timed(`MCP: a command printing ${LARGE_MIB} MiB`, 3, () =>
    agent.ask('run_command', { sandbox: id, command: `yes | head -c ${LARGE_MIB}M` }),
  )
  await sandbox.kill()
}
