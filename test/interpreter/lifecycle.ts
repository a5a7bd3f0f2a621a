import { expect, test } from 'bun:test'
import { Sandbox } from '@e2b/code-interpreter'
import { until } from '../support/until.ts'
import type { Rig } from './interpreter.isolated.ts'
import { PROGRAMS } from './languages.ts'

export function lifecycle({ server, create }: Rig) {
  async function inEachLanguage(sandbox: Sandbox, program: keyof typeof PROGRAMS.python): Promise<string[]> {
    const executions = Object.entries(PROGRAMS).map(([language, all]) => sandbox.runCode(all[program], { language }))
    return (await Promise.all(executions)).map(({ logs, error }) => error?.value ?? logs.stdout.join('').trim())
  }

  test('variables and seeded generators are intact after a pause and a move', async () => {
    const sandbox = await create()
    await inEachLanguage(sandbox, 'keep')
    const seed = 'import random, numpy; random.seed(1); numpy.random.seed(1)'
    const { logs } = await sandbox.runCode(`${seed}\n${PROGRAMS.python.random}\n${seed}`)
    await sandbox.pause()
    const resumed = await Sandbox.connect(sandbox.sandboxId, server.client)
    const { worker } = await server.execution(resumed)
    expect((await server.move(resumed)).worker).not.toBe(worker)
    expect(await inEachLanguage(resumed, 'recall')).toEqual(['42', '42', '42'])
    expect((await resumed.runCode(PROGRAMS.python.random)).logs.stdout.join('')).toBe(logs.stdout.join(''))
    await resumed.kill()
  })

  test('a disk-only resume starts the interpreter again, with the files and without the variables', async () => {
    const sandbox = await create({ envs: { GIVEN: 'at create' } })
    await sandbox.runCode('kept = open("note", "w").write("on disk")')
    await sandbox.pause({ keepMemory: false })
    await sandbox.connect()
    const { text } = await sandbox.runCode('import os; open("note").read(), os.environ["GIVEN"], "kept" in dir()')
    expect(text).toBe("('on disk', 'at create', False)")
    await sandbox.kill()
  })

  test('a server that is killed comes back', async () => {
    const sandbox = await create()
    const [before] = await sandbox.listCodeContexts()
    await sandbox.runCode('import os; os.system(f"sudo kill -KILL {os.getppid()}")').catch(() => {})
    await until(() =>
      sandbox.listCodeContexts().then(
        ([after]) => after.id !== before.id,
        () => false,
      ),
    )
    expect((await sandbox.runCode('1+1')).text).toBe('2')
    await sandbox.kill()
  })

  test('a call carries on through a move', async () => {
    const sandbox = await create()
    const onStdout = () => server.move(sandbox).then(() => sandbox.files.write('/tmp/python', ''))
    expect((await sandbox.runCode(`${PROGRAMS.python.untilFile}\n"done"`, { onStdout })).text).toBe('done')
    await sandbox.kill()
  })

  test('creates and forks share no random state, and a snapshot takes new variables', async () => {
    const [source, other] = await Promise.all([create(), create()])
    const draw = async (sandbox: Sandbox) => (await inEachLanguage(sandbox, 'random')).join(' ').split(' ')
    const draws = await Promise.all([source, other].map(draw))
    const { snapshotId } = await source.createSnapshot()
    const restored = await Sandbox.create(snapshotId, { ...server.client, envs: { GIVEN: 'later' } })
    const copies = [source, restored, ...(await source.fork({ count: 2 }))] as Sandbox[]
    draws.push(...(await Promise.all(copies.map(draw))))
    expect(new Set(draws.flat()).size).toBe(6 * draws.length)
    expect(await inEachLanguage(restored, 'variables')).toEqual(Array(3).fill('later,unset'))
    for (const sandbox of [other, ...copies]) await sandbox.kill()
  })
}
