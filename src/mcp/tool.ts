import type { CallToolResult, ToolAnnotations } from '@modelcontextprotocol/server'
import { z } from 'zod'
import type { BerthClient } from '../client/client.ts'
import { SandboxClient } from '../client/sandbox.ts'
import { BerthError, hasCode } from '../common/errors.ts'

/** How long a sandbox runs on after the last call to it. */
export const IDLE_SECONDS = 15 * 60

export type Block = CallToolResult['content'][number]
export const text = (text: string): Block => ({ type: 'text', text })

export interface Call {
  client: BerthClient
  /** The MCP client has cancelled the call, or gone. */
  signal: AbortSignal
}

export interface Tool<Input extends z.ZodType = z.ZodType> {
  title: string
  description: string
  inputSchema: Input
  annotations: ToolAnnotations
  run(input: z.output<Input>, call: Call): Promise<string | CallToolResult>
}

export const tool = <Input extends z.ZodType>(definition: Tool<Input>): Tool => definition

export const effects = {
  reads: { readOnlyHint: true, openWorldHint: false },
  adds: { destructiveHint: false, openWorldHint: false },
  replaces: { destructiveHint: true, idempotentHint: true, openWorldHint: false },
  runsAnything: { destructiveHint: true, openWorldHint: true },
} satisfies Record<string, ToolAnnotations>

export const sandboxId = z.string().min(1).describe('The ID that create_sandbox or list_sandboxes gave.')

/** The default is under the minute after which many clients give up on a call. */
export const timeoutSeconds = z.int().min(1).max(3600).default(50).describe('It is stopped after this long.')

export function explainMissing(error: unknown): never {
  if (!hasCode(error, 'not_found', 'sandbox_gone')) throw error
  const advice = 'list_sandboxes shows those that exist, and create_sandbox makes one'
  throw new BerthError('not_found', `${(error as Error).message}. ${advice}.`)
}

/** Resumes it if it is paused, and puts its timeout off until it has been idle after `seconds` of work. */
export async function wake({ client, signal }: Call, id: string, seconds = 0): Promise<void> {
  const body = { timeout: seconds + IDLE_SECONDS }
  await client.e2b('POST /sandboxes/{id}/connect', { id, body, signal }).catch(explainMissing)
}

export async function enter(call: Call, id: string, seconds?: number): Promise<SandboxClient> {
  await wake(call, id, seconds)
  return SandboxClient.open(call.client, id)
}
