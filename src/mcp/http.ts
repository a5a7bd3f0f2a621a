import {
  createMcpHandler,
  hostHeaderValidationResponse,
  isInitializeRequest,
  isJSONRPCRequest,
  originValidationResponse,
  readRequestBody,
} from '@modelcontextprotocol/server'
import { z } from 'zod'
import type { BerthClient } from '../client/client.ts'
import { BerthError, errorCodes, toBerthError } from '../common/errors.ts'
import { MiB } from '../common/limits.ts'
import { parseJson } from '../common/parse.ts'
import type { Servers } from './server.ts'

export const MCP_PATH = '/mcp'
const SESSION = 'mcp-session-id'
const LARGEST_REQUEST = 8 * MiB

const Cancellation = z.object({
  method: z.literal('notifications/cancelled'),
  params: z.object({ requestId: z.union([z.string(), z.number()]) }),
})

function refusal(cause: unknown): Response {
  const { code, message } = toBerthError(cause)
  const headers = code === 'unauthenticated' ? { 'www-authenticate': 'Bearer realm="berth"' } : undefined
  const body = { jsonrpc: '2.0', id: null, error: { code: -32_000, message } }
  return Response.json(body, { status: errorCodes[code].http, headers })
}

/** Streamable HTTP. It holds no key: each request brings its caller's own, and can do only what that key can. */
export class HttpEndpoint {
  /** Clients of the 2025 protocol cancel in a request of their own, which the SDK's stateless serving cannot match up. */
  readonly #underWay = new Map<string, AbortController>()
  readonly #handler

  constructor(
    servers: Servers,
    private readonly clientFor: (key: string) => BerthClient,
    private readonly hostnames: string[],
  ) {
    // A stream has keepalives, so a proxy does not take a long call for a dead one.
    this.#handler = createMcpHandler(({ authInfo }) => servers.create(() => clientFor(authInfo?.token ?? '')), {
      responseMode: 'sse',
    })
  }

  /** `ended` aborts when the response has been sent, or its connection has closed. */
  async answer(request: Request, ended: AbortSignal): Promise<Response> {
    const refused =
      hostHeaderValidationResponse(request, this.hostnames) ?? originValidationResponse(request, this.hostnames)
    return refused ?? this.#serve(request, ended).catch(refusal)
  }

  async #serve(request: Request, ended: AbortSignal): Promise<Response> {
    const { url, method, headers } = request
    if (new URL(url).pathname !== MCP_PATH) throw new BerthError('not_found', `MCP is served at ${MCP_PATH}`)
    const [, token] = /^Bearer +([!-~]+)$/i.exec(headers.get('authorization') ?? '') ?? []
    if (!token) throw new BerthError('unauthenticated', 'send a Berth key, as in "Authorization: Bearer KEY"')
    const key = await this.clientFor(token).call('GET /key', { signal: ended })
    const authInfo = { token, clientId: key.id, scopes: [...key.scopes] }
    if (method !== 'POST') return this.#handler.fetch(request, { authInfo })

    const body = await readRequestBody(request, LARGEST_REQUEST)
    if (body.tooLarge) throw new BerthError('too_large', `the request is over ${LARGEST_REQUEST / MiB} MiB`)
    const message = parseJson(Buffer.from(body.text), 'the body')
    const cancelled = this.#follow(message, headers.has(SESSION) ? [key.id, headers.get(SESSION)] : undefined, ended)
    const signal = AbortSignal.any([ended, cancelled])
    const response = await this.#handler.fetch(new Request(url, { method, headers, signal }), {
      authInfo,
      parsedBody: message,
    })
    // Nothing is kept for a session. It only tells apart the request IDs of clients that share a key.
    if (isInitializeRequest(message)) response.headers.set(SESSION, crypto.randomUUID())
    return response
  }

  /** Acts on a cancellation, or gives the signal by which a later one would end this message's call. */
  #follow(message: unknown, session: unknown[] | undefined, ended: AbortSignal): AbortSignal {
    const own = new AbortController()
    const cancellation = Cancellation.safeParse(message).data
    if (cancellation) this.#underWay.get(JSON.stringify([session, cancellation.params.requestId]))?.abort()
    if (session && isJSONRPCRequest(message) && !ended.aborted) {
      const name = JSON.stringify([session, message.id])
      this.#underWay.set(name, own)
      ended.addEventListener('abort', () => this.#underWay.delete(name))
    }
    return own.signal
  }
}
