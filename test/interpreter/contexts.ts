import { expect, test } from 'bun:test'
import { once } from 'node:events'
import { request } from 'node:http'
import { NotFoundError } from '@e2b/code-interpreter'
import { limits } from '../../src/common/limits.ts'
import { until } from '../support/until.ts'
import { headersFor } from './access.ts'
import type { Rig } from './interpreter.isolated.ts'

export function contexts({ sandbox, server, create }: Rig) {
  const failureOf = (work: Promise<unknown>) => work.catch((error) => error)

  test('a context has its own state and folder, until it is restarted or removed', async () => {
    const context = await sandbox.createCodeContext({ cwd: '/tmp' })
    expect(context).toMatchObject({ language: 'python', cwd: '/tmp' })
    expect(await sandbox.listCodeContexts()).toContainEqual(context)
    expect((await sandbox.runCode('import os; own = 1; os.getcwd()', { context })).text).toBe('/tmp')
    expect((await sandbox.runCode('own')).error?.name).toBe('NameError')

    const onStdout = () => sandbox.restartCodeContext(context)
    const cut = await sandbox.runCode('print(flush=True)\nwhile True: pass', { context, onStdout })
    expect(cut.error?.value).toContain('restarted')
    expect((await sandbox.runCode('own', { context })).error?.name).toBe('NameError')

    const pid = (await sandbox.runCode('import os; os.getpid()', { context })).text
    await sandbox.removeCodeContext(context)
    expect(await sandbox.listCodeContexts()).not.toContainEqual(context)
    expect(await failureOf(sandbox.runCode('1', { context }))).toBeInstanceOf(NotFoundError)
    await until(async () => !(await sandbox.files.exists(`/proc/${pid}`)))
  })

  test('calls to one context take turns, each with its own output', async () => {
    const numbers = Array.from({ length: 10 }, (_, n) => `${n}`)
    const executions = await Promise.all(numbers.map((n) => sandbox.runCode(`print(${n}, end=''); ${n}`)))
    expect(executions.map(({ logs, text }) => [...logs.stdout, text])).toEqual(numbers.map((n) => [n, n]))
  })

  test('a context past the limit is refused, until one is removed', async () => {
    const own = await create()
    const another = () => own.createCodeContext({ language: 'bash' })
    const made = await Promise.all(Array.from({ length: limits.codeContexts - 1 }, another))
    for (const refused of [another(), own.runCode('1', { language: 'javascript' })].map(failureOf))
      expect((await refused).message).toMatch(/^429.*32 contexts; remove one/)
    await own.removeCodeContext(made[0])
    expect((await own.runCode('echo room', { context: await another() })).logs.stdout).toEqual(['room\n'])
    await own.kill()
  })

  test('a call past the limit of those waiting is refused, and the others all run', async () => {
    const context = await sandbox.createCodeContext({ language: 'bash' })
    const waiting = () => sandbox.runCode('until [ -e /tmp/go ]; do sleep 0.1; done; echo ran', { context })
    const calls = Array.from({ length: limits.codeCallsPerContext + 1 }, waiting).map(failureOf)
    expect((await Promise.race(calls)).message).toMatch(/^429.*64 calls are already waiting/)
    await sandbox.files.write('/tmp/go', '')
    const ran = (await Promise.all(calls)).filter(({ logs }) => logs?.stdout[0] === 'ran\n')
    expect(ran).toHaveLength(limits.codeCallsPerContext)
    await sandbox.removeCodeContext(context)
  })

  test('code that ignores interrupts is killed, and the next call is told', async () => {
    const context = await sandbox.createCodeContext({ language: 'bash' })
    await failureOf(sandbox.runCode("trap '' INT; sleep 1000", { context, timeoutMs: 1000 }))
    const { logs } = await sandbox.runCode('echo alive', { context })
    expect(logs).toEqual({ stdout: ['alive\n'], stderr: [expect.stringContaining('without the earlier variables')] })
    await sandbox.removeCodeContext(context)
  })

  test('endless output to a client that does not read is interrupted', async () => {
    const call = request(`${server.url}/execute`, { method: 'POST', headers: headersFor(sandbox) })
    const [response] = await once(call.end(JSON.stringify({ language: 'bash', code: 'yes 0123456789' })), 'response')
    expect((await sandbox.runCode('echo next', { language: 'bash' })).logs.stdout).toEqual(['next\n'])
    const tail = Buffer.concat(await response.toArray()).subarray(-300)
    expect(tail.toString()).toContain('ahead of the client')
  })

  test.each<[string, () => Promise<unknown>, RegExp]>([
    ['an unknown language', () => sandbox.runCode('1', { language: 'cobol' }), /^400.*python.*bash/],
    ['a missing folder', () => sandbox.createCodeContext({ cwd: '/nowhere' }), /^400.*\/nowhere does not exist/],
    ["a variable's bad name", () => sandbox.runCode('1', { envs: { 'A;B': '' } }), /^400.*env_vars/],
    ['code over the limit', () => sandbox.runCode('#'.repeat(9 * 2 ** 20)), /^413.*8 MiB/],
    ['an unknown context', () => sandbox.restartCodeContext('none'), /was not found/],
  ])('%s is refused, with the reason', async (_, call, reason) => {
    expect((await failureOf(call())).message).toMatch(reason)
  })
}
