import { expect, test } from 'bun:test'
import { Agent } from '../support/mcp.ts'
import { until } from '../support/until.ts'
import type { Rig } from './mcp.test.ts'

export function commands({ server, env, agent, sandbox, run, stubborn }: Rig) {
  const savedIn = (text: string) => /\/tmp\/output-\w+\.log/.exec(text)?.[0]

  test('a command gives both streams in order, and its exit code, and waits for no input', async () => {
    expect(await run('echo $GIVEN; pwd >&2; cat; printf last; exit 3', { cwd: '/tmp' })).toMatchObject({
      isError: true,
      text: 'at create\n/tmp\nlast\n[Exit code 3.]',
    })
  })

  test('long output keeps its head and tail in whole characters, and the file has the rest', async () => {
    const { text } = await run(`python3 -c "print('head' + '€' * 100_000 + 'tail')"`)
    const [, head = '', cut, tail = ''] = /^(head€+)\n\[(\d+) of 300009 bytes.*\]\n(€+tail\n)\[Exit/.exec(text) ?? []
    expect(Buffer.byteLength(head + tail) + Number(cut)).toBe(300_009)
    expect(Buffer.byteLength(text)).toBeLessThan(33 * 1024)
    expect((await run(`wc -c <${savedIn(text)}`)).text).toStartWith('300009\n')
  })

  test('of a flood only the ends are kept, and the answer says how much is lost', async () => {
    const { text } = await run('echo head; yes | head -c 12000000; echo tail')
    const lost = Number(/has all but (\d+) bytes/.exec(text)?.[1])
    const [size] = (await run(`grep -v 'not kept' ${savedIn(text)} | wc -c`)).text.split('\n')
    expect(text).toMatch(/^head\n.*of 12000010 bytes.*tail\n\[Exit code 0/s)
    expect(Number(size)).toBeLessThan(6.1 * 2 ** 20)
    expect(Number(size) - 1 + lost).toBe(12_000_010)
  })

  test('output that is not text is called so, and saved exactly', async () => {
    const { text } = await run(String.raw`printf '\xff\x00'`)
    expect(text).toContain('not all UTF-8 text')
    expect(await agent.ask('read_file', { sandbox, path: savedIn(text), encoding: 'base64' })).toBe('/wA=')
  })

  test('a timeout kills the command', async () => {
    const { input, isRunning } = stubborn('late')
    expect(await agent.refusal('run_command', { ...input, timeout_seconds: 1 })).toContain('Killed after 1 s')
    await until(async () => !(await isRunning()))
  })

  test('cancelling a call kills its command, and so does the client leaving', async () => {
    const [cancelled, left] = [stubborn('cancelled'), stubborn('left')]
    const [other, cancel] = [await Agent.overStdio(env), new AbortController()]
    const calls = Promise.allSettled([
      other.call('run_command', cancelled.input, cancel.signal),
      other.call('run_command', left.input),
    ])
    await until(async () => (await cancelled.isRunning()) && left.isRunning())
    cancel.abort()
    await until(async () => !(await cancelled.isRunning()))
    expect(await left.isRunning()).toBe(true)
    await other.client.close()
    await until(async () => !(await left.isRunning()))
    await calls
  })

  test("a server in the background answers at its port's URL, until it is stopped as the answer says", async () => {
    const { text } = await run('echo $((6 * 7)); cd /etc && python3 -m http.server 8000', { background: true })
    const { host } = new URL(await agent.ask('get_port_url', { sandbox, port: 8000 }))
    const status = async () => (await fetch(`${server.url}/passwd`, { headers: { host } })).status
    await until(async () => (await status()) === 200)
    expect(await agent.ask('read_file', { sandbox, path: savedIn(text) })).toStartWith('42\n')
    await run(/run: (.*)/.exec(text)?.[1] ?? '')
    await until(async () => (await status()) === 502)
  })
}
