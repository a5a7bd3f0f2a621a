import { z } from 'zod'
import { BerthError, hasCode, messageOf } from '../../common/errors.ts'
import { CODE_INTERPRETER } from '../../wire/guest-layout.ts'
import { effects, enter, explainMissing, IDLE_SECONDS, sandboxId, tool, wake } from '../tool.ts'

const LISTED = 100

export const create_sandbox = tool({
  title: 'Create a sandbox',
  description:
    'Starts an isolated Linux machine and returns its ID. Reuse one sandbox for a whole task. ' +
    `It pauses after ${IDLE_SECONDS / 60} idle minutes, keeping its files and processes, and resumes when it is used.`,
  inputSchema: z.strictObject({
    template: z
      .string()
      .min(1)
      .default('base')
      .describe(
        `"base" is Debian with Python, git, curl, apt and sudo. "${CODE_INTERPRETER}" adds pandas and matplotlib, ` +
          'and run_code needs it. The user may have built others.',
      ),
    env: z.record(z.string(), z.string()).optional().describe('Environment variables for every command.'),
    internet: z.boolean().default(true).describe('Whether it may reach the public internet.'),
  }),
  annotations: effects.adds,
  async run({ template, env, internet }, { client, signal }) {
    const body = {
      templateID: template,
      envVars: env,
      allow_internet_access: internet,
      timeout: IDLE_SECONDS,
      autoPause: true,
      autoResume: { enabled: true },
    }
    const { sandboxID } = await client.e2b('POST /sandboxes', { body, signal }).catch((error) => {
      if (!hasCode(error, 'not_found')) throw error
      throw new BerthError('not_found', `${messageOf(error)}. Use "base" or "${CODE_INTERPRETER}".`)
    })
    return `Created sandbox ${sandboxID} from ${template}.`
  },
})

export const list_sandboxes = tool({
  title: 'List sandboxes',
  description: 'Lists the running and paused sandboxes, newest first. Some may be in use by other people or agents.',
  inputSchema: z.strictObject({ page: z.string().optional().describe('From the end of an earlier answer.') }),
  annotations: effects.reads,
  async run({ page }, { client, signal }) {
    const query = { limit: LISTED, nextToken: page }
    const { sandboxes, nextToken } = await client.call('GET /sandboxes', { query, signal })
    const lines = sandboxes.map(({ id, state, template, startedAt }) => `${id} ${state} ${template} ${startedAt}`)
    if (nextToken) lines.push(`[There are more: call again with page "${nextToken}".]`)
    return lines.join('\n') || 'There are none. create_sandbox makes one.'
  },
})

export const remove_sandbox = tool({
  title: 'Remove a sandbox',
  description: 'Deletes a sandbox with all its files, for good. Remove those that you made once the task is done.',
  inputSchema: z.strictObject({ sandbox: sandboxId }),
  annotations: effects.replaces,
  async run({ sandbox: id }, { client, signal }) {
    await client.e2b('DELETE /sandboxes/{id}', { id, signal }).catch(explainMissing)
    return `Removed sandbox ${id}.`
  },
})

export const pause_sandbox = tool({
  title: 'Pause a sandbox',
  description: 'Saves a sandbox to disk with its files and processes, and frees its memory. Using it resumes it.',
  inputSchema: z.strictObject({ sandbox: sandboxId }),
  annotations: { ...effects.adds, idempotentHint: true },
  async run({ sandbox: id }, { client, signal }) {
    await client.e2b('POST /sandboxes/{id}/pause', { id, body: {}, signal }).catch((error) => {
      if (!hasCode(error, 'already_exists')) explainMissing(error)
    })
    return `Sandbox ${id} is paused.`
  },
})

export const fork_sandbox = tool({
  title: 'Fork a sandbox',
  description:
    'Copies a sandbox with its files, memory and running processes, and returns the ID of the copy. ' +
    'Use it to try something risky, or several approaches from one starting point.',
  inputSchema: z.strictObject({ sandbox: sandboxId }),
  annotations: effects.adds,
  async run({ sandbox: id }, call) {
    await wake(call, id)
    const body = { timeout: IDLE_SECONDS }
    const [fork] = await call.client.e2b('POST /sandboxes/{id}/fork', { id, body, signal: call.signal })
    if (!fork || 'error' in fork) throw new BerthError('wrong_state', `no copy was made: ${fork?.error.message}`)
    return `Created sandbox ${fork.sandbox.sandboxID} as a copy of ${id}.`
  },
})

export const get_port_url = tool({
  title: "Get a port's URL",
  description:
    'Gives the URL at which the user can open an HTTP server that runs in a sandbox. ' +
    'Start the server with run_command in the background. It may listen on localhost.',
  inputSchema: z.strictObject({ sandbox: sandboxId, port: z.int().min(1).max(65_535) }),
  annotations: effects.reads,
  async run({ sandbox: id, port }, call) {
    const sandbox = await enter(call, id)
    const { hasPrivatePorts } = await call.client.call('GET /sandboxes/{id}', { id, signal: call.signal })
    const header = `E2b-Traffic-Access-Token: ${sandbox.access.trafficToken}`
    return `${sandbox.portUrl(port)}/${hasPrivatePorts ? `\nIts ports are private. Each request needs the header ${header}` : ''}`
  },
})
