import { afterAll, beforeAll, expect, test } from 'bun:test'
import { Agent } from '../support/mcp.ts'
import { until } from '../support/until.ts'
import type { Rig } from './interpreter.isolated.ts'

export function mcp({ server }: Rig) {
  let agent: Agent
  let sandbox: string
  beforeAll(async () => {
    agent = await Agent.overStdio({ E2B_API_URL: server.url, E2B_API_KEY: server.key })
    sandbox = await agent.make('create_sandbox', { template: 'code-interpreter-v1' })
  })
  afterAll(async () => {
    await agent.ask('remove_sandbox', { sandbox })
    await agent.client.close()
  })
  const run = (code: string, more = {}) => agent.call('run_code', { sandbox, code, ...more })

  test('run_code keeps variables, also through a timeout, and gives values, prints and tracebacks', async () => {
    expect((await run('x = 41')).text).toBe('[It ran, with no output.]')
    expect(await run('import time; time.sleep(600)', { timeout_seconds: 1 })).toMatchObject({
      isError: true,
      text: expect.stringContaining('Interrupted after 1 s'),
    })
    expect((await run('print("a", end=""); x + 1')).text).toBe('a\n42\n')
    expect((await run('[1, 2].length', { language: 'typescript' })).text).toBe('2\n')
    const { isError, text } = await run('1 / 0')
    expect([isError, text.includes('ZeroDivisionError'), text.includes('\x1b')]).toEqual([true, true, false])
  })

  test('run_code gives charts as images, and says which it left out', async () => {
    const { content, text } = await run(
      'import matplotlib.pyplot as plt\nfor n in range(9): plt.figure(figsize=(1, 1)).gca().plot([0, n])',
    )
    const images = content.flatMap((block) => (block.type === 'image' ? atob(block.data).slice(1, 4) : []))
    expect(images).toEqual(Array(8).fill('PNG'))
    expect(text).toContain('[Image 8.]\n[An image was left out')
  })

  test('a pause during run_code is named, and the next call resumes the sandbox', async () => {
    const call = run('open("begun", "w").close(); import time; time.sleep(600)', { timeout_seconds: 600 })
    await until(async () => !(await agent.call('read_file', { sandbox, path: 'begun' })).isError)
    await agent.ask('pause_sandbox', { sandbox })
    expect(await call).toMatchObject({ isError: true, text: expect.stringContaining('paused') })
    expect((await run('6 * 7')).text).toBe('42\n')
  })

  test("run_code cuts long output, and saves it where the model's other tools find it", async () => {
    const { text } = await run('print("x" * 1_000_000)')
    const command = `wc -c <${/All of it is in (\S+):/.exec(text)?.[1]}`
    expect(await agent.ask('run_command', { sandbox, command })).toStartWith('1000001\n')
  })
}
