import { once } from 'node:events'
import { Agent, type IncomingMessage, request } from 'node:http'
import { request as secureRequest } from 'node:https'
import { Readable } from 'node:stream'
import { pipeline } from 'node:stream/promises'
import { Sandbox } from 'e2b'

/** Any server that speaks E2B's protocol. */
export interface Target {
  apiKey: string
  apiUrl: string
  sandboxUrl: string
  domain: string
}

export const create = (target: Target) => Sandbox.create({ ...target, timeoutMs: 3_600_000 })

const agent = new Agent({ keepAlive: true })

/** A bare request to a sandbox, for where the client library would measure itself. */
export async function send(
  target: Target,
  sandbox: Sandbox,
  path: string,
  upload?: { type: string; body: Iterable<Uint8Array> },
): Promise<IncomingMessage> {
  const isSecure = target.sandboxUrl.startsWith('https:')
  const outgoing = (isSecure ? secureRequest : request)(target.sandboxUrl + path, {
    agent: isSecure ? undefined : agent,
    method: upload ? 'POST' : 'GET',
    headers: { ...headersFor(sandbox), ...(upload && { 'content-type': upload.type }) },
  })
  const [[response]] = await Promise.all([
    once(outgoing, 'response'),
    pipeline(Readable.from(upload?.body ?? []), outgoing),
  ])
  if (response.statusCode !== 200) throw new Error(`${path} answered ${response.statusCode}`)
  return response
}

export const headersFor = (sandbox: Sandbox) => ({
  'e2b-sandbox-id': sandbox.sandboxId,
  'e2b-sandbox-port': '49983',
  'x-access-token': (sandbox as unknown as { envdAccessToken?: string }).envdAccessToken ?? '',
})

export async function bytesIn(response: IncomingMessage): Promise<number> {
  let bytes = 0
  await once(
    response.on('data', (chunk) => (bytes += chunk.length)),
    'end',
  )
  return bytes
}
