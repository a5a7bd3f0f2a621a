import { expect, test } from 'bun:test'
import { InMemoryTransport } from '@modelcontextprotocol/client'
import { BerthClient } from '../../src/client/client.ts'
import { Servers } from '../../src/mcp/server.ts'
import { Agent } from '../support/mcp.ts'
import type { Rig } from './mcp.test.ts'

async function agentFor(url: string): Promise<Agent> {
  const [near, far] = InMemoryTransport.createLinkedPair()
  await new Servers().create(() => new BerthClient(url, 'no-key')).connect(far)
  return Agent.connect(near)
}

export function sandboxes({ server, agent, sandbox, run }: Rig) {
  test('only the tools that change nothing say that they are read-only', async () => {
    const { tools } = await agent.client.listTools()
    const readers = tools.filter(({ annotations }) => annotations?.readOnlyHint).map(({ name }) => name)
    expect(readers.sort()).toEqual(['get_port_url', 'list_files', 'list_sandboxes', 'read_file'])
  })

  test('a fork has its own files, resumes when it is used after a pause, and is gone once removed', async () => {
    await run('echo before >note')
    const fork = await agent.make('fork_sandbox', { sandbox })
    await run('echo after >note')
    await agent.ask('pause_sandbox', { sandbox: fork })
    await agent.ask('pause_sandbox', { sandbox: fork })
    expect(await agent.ask('list_sandboxes')).toMatch(new RegExp(`^${fork} paused base .*\n${sandbox} running base`))
    expect(await agent.ask('read_file', { sandbox: fork, path: 'note' })).toBe('before\n')
    await agent.ask('remove_sandbox', { sandbox: fork })
    expect(await agent.refusal('run_command', { sandbox: fork, command: 'true' })).toContain('create_sandbox')
  })

  test('a call puts the timeout off beyond its own end, and the timeout only pauses', async () => {
    await server.api('POST', `/sandboxes/${sandbox}/timeout`, { timeout: 100 })
    const began = Date.now()
    await run('true', { timeout_seconds: 3600 })
    const { endAt, lifecycle } = (await server.api('GET', `/sandboxes/${sandbox}`)).body
    expect(Date.parse(endAt)).toBeGreaterThan(began + 3_600_000)
    expect(lifecycle).toEqual({ onTimeout: 'pause', autoResume: true })
  })

  test('a sandbox made without internet has none', async () => {
    expect((await server.api('GET', `/sandboxes/${sandbox}`)).body.allowInternetAccess).toBe(false)
  })

  test('a client that asks for progress gets it', async () => {
    const cancel = new AbortController()
    const call = { name: 'run_command', arguments: { sandbox, command: 'sleep 600' } }
    const options = { signal: cancel.signal, onprogress: () => cancel.abort('progress came') }
    await expect(agent.client.callTool(call, options)).rejects.toThrow('progress came')
  })

  test("a private port's URL comes with the header that opens it", async () => {
    const { sandboxId } = await server.create({ network: { allowPublicTraffic: false } })
    const answer = await agent.ask('get_port_url', { sandbox: sandboxId, port: 8000 })
    const [, host = '', name = '', token = ''] = /^http:\/\/(\S+)\/\n.* (\S+): (\S+)$/.exec(answer) ?? []
    const status = async (more = {}) => (await fetch(server.url, { headers: { host, ...more } })).status
    expect([await status(), await status({ [name]: token })]).toEqual([403, 502])
  })

  test('a mistake is answered with the next step', async () => {
    expect(await agent.refusal('create_sandbox', { template: 'nope' })).toContain('Use "base"')
    expect(await agent.refusal('run_code', { sandbox, code: '1' })).toMatch(/template base.*Use run_command/)
    expect(await agent.refusal('run_command', { sandbox, command: 'true', timeout: 1 })).toContain('"timeout"')
    await using stranger = await agentFor(server.url)
    expect(await stranger.refusal('list_sandboxes')).toContain('valid Berth key')
    await using lost = await agentFor('http://127.0.0.1:1')
    expect(await lost.refusal('list_sandboxes')).toContain('`berth up`')
  })

  test('a create whose template is still being built says to call again', async () => {
    const fetch = () => Response.json({ reason: 'being_built', message: 'it is at step 1 of 3' }, { status: 503 })
    using building = Bun.serve({ hostname: '127.0.0.1', port: 0, fetch })
    await using waiting = await agentFor(building.url.origin)
    expect(await waiting.refusal('create_sandbox')).toMatch(/step 1 of 3\n.*create_sandbox again/)
  })
}
