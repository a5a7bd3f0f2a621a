import { afterAll, beforeAll, expect, test } from 'bun:test'
import { StreamableHTTPClientTransport } from '@modelcontextprotocol/client'
import { berth, expectMistake } from '../support/cli.ts'
import { Agent } from '../support/mcp.ts'
import { newKey } from '../support/tenants.ts'
import { until } from '../support/until.ts'
import type { Rig } from './mcp.test.ts'

export function http({ server, env, sandbox, stubborn }: Rig) {
  // Keys must not go to a proxy on their way to loopback. If they did, every call would fail at this closed port.
  const proxy = { HTTP_PROXY: 'http://127.0.0.1:1', http_proxy: 'http://127.0.0.1:1', NO_PROXY: '', no_proxy: '' }
  const listen = (address: string) => berth(['mcp', '--listen', address], { env: { ...process.env, ...env, ...proxy } })
  let mcp: ReturnType<typeof listen>
  let url: URL
  beforeAll(async () => {
    mcp = listen('0')
    await mcp.prints('bearer token')
    url = new URL(/http:\S+\/mcp/.exec(mcp.output)?.[0] ?? '')
  })
  afterAll(() => mcp[Symbol.asyncDispose]())

  const connect = (key: string, mode?: 'legacy' | 'auto') =>
    Agent.connect(new StreamableHTTPClientTransport(url, { authProvider: { token: async () => key } }), mode)

  test.each([
    ['legacy', '2025'],
    ['auto', '2026'],
  ] as const)("a %s client's cancellation kills its command, and not another's of the same ID", async (mode, year) => {
    const [first, second] = [await connect(server.key, mode), await connect(server.key, mode)]
    expect(first.client.getNegotiatedProtocolVersion()).toStartWith(year)
    const [mine, theirs, cancel] = [stubborn(`mine-${mode}`), stubborn(`theirs-${mode}`), new AbortController()]
    const calls = Promise.allSettled([
      first.call('run_command', mine.input, cancel.signal),
      second.call('run_command', theirs.input),
    ])
    await until(async () => (await mine.isRunning()) && theirs.isRunning())
    cancel.abort()
    await until(async () => !(await mine.isRunning()))
    expect(await theirs.isRunning()).toBe(true)
    expect(await first.ask('run_command', { sandbox, command: 'echo on' })).toStartWith('on\n')
    await Promise.all([first.client.close(), second.client.close(), calls])
    await until(async () => !(await theirs.isRunning()))
  })

  test("a caller has its own key's reach, and never that of the key in the server's environment", async () => {
    const { id, key } = await newKey(server, 'another')
    await using other = await connect(key)
    expect(await other.ask('list_sandboxes')).toStartWith('There are none')
    expect(await other.refusal('read_file', { sandbox, path: '/etc/passwd' })).toContain('not found')
    await server.api('DELETE', `/berth/v1/keys/${id}`)
    await expect(other.call('list_sandboxes')).rejects.toThrow()
  })

  test('a request needs a valid key, its own host name, and no foreign origin', async () => {
    const status = async (more: Record<string, string>, body = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}') => {
      const usual = { accept: 'application/json, text/event-stream', 'content-type': 'application/json' }
      const headers = { ...usual, authorization: `Bearer ${server.key}`, ...more }
      return (await fetch(url, { method: 'POST', headers, body })).status
    }
    expect(await status({})).toBe(200)
    expect(await status({ authorization: '' })).toBe(401)
    expect(await status({ authorization: 'Bearer e2b_wrong' })).toBe(401)
    expect(await status({ host: 'rebound.test' })).toBe(403)
    expect(await status({ origin: `http://8000-${sandbox}.localhost` })).toBe(403)
    expect(await status({}, '{')).toBe(400)
  })

  test('an address that is taken, or is not loopback, is refused in a line or two', async () => {
    await Promise.all([
      expectMistake(listen(url.port), '--listen'),
      expectMistake(listen('0.0.0.0:0'), '--behind-proxy'),
    ])
  })

  test('stopping the server kills the commands under way', async () => {
    const { input, isRunning } = stubborn('stopped')
    await using agent = await connect(server.key)
    void agent.call('run_command', input).catch(() => {})
    await until(isRunning)
    process.kill(mcp.pid, 'SIGTERM')
    expect(await mcp.exit).toBe(0)
    await until(async () => !(await isRunning()))
  })
}
