import { type CallToolResult, Client, type Transport } from '@modelcontextprotocol/client'
import { StdioClientTransport } from '@modelcontextprotocol/client/stdio'
import { BERTH } from './server.ts'

/** The official client, as an agent's host uses it. */
export class Agent {
  private constructor(readonly client: Client) {}

  /** `legacy` is the protocol of 2025, and `auto` the newest that both ends know. */
  static async connect(transport: Transport, mode: 'legacy' | 'auto' = 'legacy'): Promise<Agent> {
    const client = new Client({ name: 'test', version: '1' }, { versionNegotiation: { mode } })
    await client.connect(transport)
    return new Agent(client)
  }

  static overStdio(env: Record<string, string>, command = BERTH, args = ['mcp']): Promise<Agent> {
    return Agent.connect(new StdioClientTransport({ command, args, env }))
  }

  async call(name: string, input: object = {}, signal?: AbortSignal) {
    const result: CallToolResult = await this.client.callTool({ name, arguments: { ...input } }, { signal })
    const texts = result.content.flatMap((block) => (block.type === 'text' ? block.text : []))
    return { ...result, texts, text: texts.join('\n') }
  }

  /** The text of a call that must succeed. */
  async ask(name: string, input?: object): Promise<string> {
    const { isError, text } = await this.call(name, input)
    if (isError) throw new Error(`${name} failed: ${text}`)
    return text
  }

  /** The text of a call that must fail. */
  async refusal(name: string, input?: object): Promise<string> {
    const { isError, text } = await this.call(name, input)
    if (!isError) throw new Error(`${name} succeeded: ${text}`)
    return text
  }

  /** The ID of the sandbox that a call makes. */
  async make(name = 'create_sandbox', input?: object): Promise<string> {
    return /^Created sandbox (\w+)/.exec(await this.ask(name, input))?.[1] as string
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.client.close()
  }
}
