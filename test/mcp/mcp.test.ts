import { afterAll, describe } from 'bun:test'
import { Agent } from '../support/mcp.ts'
import { Server } from '../support/server.ts'
import { commands } from './commands.ts'
import { files } from './files.ts'
import { http } from './http.ts'
import { sandboxes } from './sandboxes.ts'

// One file, so that all share a server and a sandbox.
const server = await Server.start('--workers', '1')
const env = { E2B_API_URL: server.url, E2B_API_KEY: server.key }
const agent = await Agent.overStdio(env)
afterAll(() => agent.client.close().finally(() => server.close()))
const sandbox = await agent.make('create_sandbox', { env: { GIVEN: 'at create' }, internet: false })

const run = (command: string, more = {}) => agent.call('run_command', { sandbox, command, ...more })

/** A command that only SIGKILL ends, and a way to look for it. */
function stubborn(name: string) {
  const command = `trap '' HUP INT TERM; (exec -a stubborn-${name} sleep 600) & wait`
  const isRunning = async () => !(await run(`grep -qs '^stubborn-${name}' /proc/[0-9]*/cmdline`)).isError
  return { input: { sandbox, command, timeout_seconds: 600 }, isRunning }
}

const rig = { server, env, agent, sandbox, run, stubborn }
export type Rig = typeof rig

for (const suite of [sandboxes, commands, files, http]) describe(suite.name, () => suite(rig))
