import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { type ClientRequest, type IncomingMessage, type OutgoingHttpHeaders, request } from 'node:http'
import { buffer } from 'node:stream/consumers'
import { CommandExitError, type CommandResult, type CommandStartOpts, type Sandbox } from 'e2b'
import type { Server } from './server.ts'
import { SLOWNESS } from './until.ts'

export const STREAM_TYPE = { 'content-type': 'application/connect+json' }

export const sha256 = (bytes: Uint8Array | string) => createHash('sha256').update(bytes).digest('hex')

type Options = Omit<CommandStartOpts, 'background'>

/** A command's stdout, trimmed. It must succeed. */
export const sh = async (sandbox: Sandbox, command: string, options?: Options) =>
  (await outcome(sandbox, command, options).then(requireSuccess)).stdout.trim()

function requireSuccess(result: CommandResult): CommandResult {
  if (result.exitCode !== 0) throw new Error(`exit code ${result.exitCode}: ${result.stdout}${result.stderr}`)
  return result
}

/** How a command ended, whether or not it succeeded. */
export const outcome = (sandbox: Sandbox, command: string, options?: Options) =>
  settled(sandbox.commands.run(command, { timeoutMs: 60_000 * SLOWNESS, ...options }))

export const settled = (result: Promise<CommandResult>): Promise<CommandResult> =>
  result.catch((error) => {
    if (error instanceof CommandExitError) return error
    throw error
  })

/** What a promise was rejected with. */
export const failure = (work: Promise<unknown>): Promise<Error> =>
  work.then(
    () => Promise.reject(new Error('it was expected to fail')),
    (error) => error,
  )

/** Whether a process with just this command line is alive. */
export const isRunning = async (sandbox: Sandbox, commandLine: string) =>
  (await outcome(sandbox, `pgrep -xf '${commandLine}'`)).exitCode === 0

export async function agentMemoryMiB(sandbox: Sandbox): Promise<number> {
  return Number(/VmRSS:\s*(\d+)/.exec(await sandbox.files.read('/proc/1/status'))?.[1]) / 1024
}

export const agentDescriptors = async (sandbox: Sandbox) => (await sandbox.files.list('/proc/1/fd')).length

export function envelope(message: object | string, flags = 0): Buffer {
  const payload = Buffer.from(typeof message === 'string' ? message : JSON.stringify(message))
  const head = Buffer.of(flags, 0, 0, 0, 0)
  head.writeUInt32BE(payload.length, 1)
  return Buffer.concat([head, payload])
}

interface StreamMessage {
  event?: {
    start?: { pid: number }
    data?: { stdout?: string; stderr?: string; pty?: string }
    end?: { exitCode: number; status: string }
    keepalive?: object
  }
  error?: { code: string; message: string }
}

/** A streamed answer's messages, the trailer included. Nothing is read until one is asked for. */
export async function* messagesIn(response: IncomingMessage): AsyncGenerator<StreamMessage> {
  let bytes = Buffer.alloc(0)
  for await (const chunk of response) {
    bytes = Buffer.concat([bytes, chunk])
    while (bytes.length >= 5 && bytes.length >= 5 + bytes.readUInt32BE(1)) {
      const end = 5 + bytes.readUInt32BE(1)
      yield JSON.parse(bytes.toString('utf8', 5, end))
      bytes = bytes.subarray(end)
    }
  }
}

export const outputOf = (messages: StreamMessage[], name: 'stdout' | 'stderr' = 'stdout') =>
  Buffer.concat(messages.map(({ event }) => Buffer.from(event?.data?.[name] ?? '', 'base64')))

export const responseTo = async (sent: ClientRequest): Promise<IncomingMessage> => (await once(sent, 'response'))[0]

export async function answerTo(sent: ClientRequest) {
  const response = await responseTo(sent)
  const bytes = await buffer(response)
  const isJson = response.headers['content-type'] === 'application/json'
  return { status: response.statusCode, headers: response.headers, bytes, body: isJson && JSON.parse(`${bytes}`) }
}

/** Speaks to a sandbox over bare HTTP, a connection to each request, for what the client cannot send or hides. */
export class RawClient {
  constructor(
    private readonly server: Server,
    private readonly sandbox: Sandbox,
  ) {}

  /** The caller writes the body. */
  begin(method: string, path: string, headers: OutgoingHttpHeaders = {}): ClientRequest {
    const options = { method, agent: false, headers: { ...this.server.headersFor(this.sandbox), ...headers } }
    // A test that cuts a request short causes an error, and one that awaits the answer still sees it.
    return request(this.server.url + path, options).on('error', () => {})
  }

  send(method: string, path: string, headers?: OutgoingHttpHeaders, body?: Uint8Array | string) {
    return answerTo(this.begin(method, path, headers).end(body))
  }

  call(method: string, message: object | string, headers?: OutgoingHttpHeaders) {
    const body = typeof message === 'string' ? message : JSON.stringify(message)
    return this.send('POST', `/${method}`, { 'content-type': 'application/json', ...headers }, body)
  }

  async stream(method: string, message: object | Buffer, headers?: OutgoingHttpHeaders) {
    const sent = this.begin('POST', `/${method}`, { ...STREAM_TYPE, ...headers })
    const messages = messagesIn(await responseTo(sent.end(Buffer.isBuffer(message) ? message : envelope(message))))
    return { messages, disconnect: () => void sent.destroy() }
  }

  /** Starts a program with no shell, and reads no further than its PID. */
  async start([cmd, ...args]: string[], headers?: OutgoingHttpHeaders) {
    const stream = await this.stream('process.Process/Start', { process: { cmd, args } }, headers)
    const first: StreamMessage = (await stream.messages.next()).value
    if (!first.event?.start) throw new Error(`${cmd} did not start: ${JSON.stringify(first)}`)
    return { ...stream, pid: first.event.start.pid }
  }
}
