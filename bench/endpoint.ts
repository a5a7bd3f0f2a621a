import assert from 'node:assert/strict'
import { encodeEnvelope } from '@connectrpc/connect/protocol'
import type { Sandbox } from 'e2b'

const BERTH = 'Berth'

/** One sandbox behind E2B's data plane protocol: Berth's, or a peer's. */
export class Endpoint {
  constructor(
    readonly name: string,
    readonly url: string,
    readonly sandbox: string,
    private readonly tokens: Record<string, string> = {},
  ) {}

  static of(sandbox: Sandbox, url: string): Endpoint {
    const { sandboxId, envdAccessToken = '', trafficAccessToken = '' } = sandbox as never
    const tokens = { 'x-access-token': envdAccessToken, 'e2b-traffic-access-token': trafficAccessToken }
    return new Endpoint(BERTH, url, sandboxId, tokens)
  }

  /** The URL's path is the sandbox's ID, which also names the peer in the table. */
  static peer(text: string): Endpoint {
    const { origin, pathname } = new URL(text)
    assert.match(pathname, /^\/\w+$/, "a peer's URL ends with the ID of its sandbox")
    return new Endpoint(pathname.slice(1), origin, pathname.slice(1))
  }

  /** E2B's proxies now and then cut a stream as it starts. A peer gets further tries, and Berth does not. */
  async patiently<T>(work: () => Promise<T>, tries = this.name === BERTH ? 1 : 5): Promise<T> {
    return tries > 1 ? work().catch(() => this.patiently(work, tries - 1)) : work()
  }

  headers(port = 49_983): Record<string, string> {
    const user = { authorization: `Basic ${btoa('user:')}` }
    return { 'e2b-sandbox-id': this.sandbox, 'e2b-sandbox-port': `${port}`, ...this.tokens, ...user }
  }

  fileUrl(path: string): string {
    return `${this.url}/files?path=${path}&username=user`
  }

  async post(url: string, type: string, body: string | Uint8Array, signal?: AbortSignal): Promise<Response> {
    const headers = { ...this.headers(), 'content-type': type, 'accept-encoding': 'identity' }
    const response = await fetch(url, { method: 'POST', headers, body, signal })
    if (!response.ok) throw new Error(`${this.name} answered ${response.status}: ${await response.text()}`)
    return response
  }

  async write(path: string, content: string): Promise<void> {
    await (await this.post(this.fileUrl(path), 'application/octet-stream', content)).text()
  }

  async call(method: string, request: object): Promise<void> {
    await (await this.post(`${this.url}/process.Process/${method}`, 'application/json', JSON.stringify(request))).text()
  }

  /** The events of a login shell, started as E2B's clients start one. */
  async *start(line: string, options: object = {}) {
    const leave = new AbortController()
    const url = `${this.url}/process.Process/Start`
    const response = await this.post(url, 'application/connect+json', startRequest(line, options), leave.signal)
    let [held, isOver] = [Buffer.alloc(0), false]
    try {
      for await (const chunk of response.body) {
        held = Buffer.concat([held, chunk])
        for (let end = 0; held.length >= 5; held = held.subarray(end)) {
          end = 5 + held.readUInt32BE(1)
          if (held.length < end) break
          const { event, error } = JSON.parse(held.toString('utf8', 5, end))
          assert.equal(error, undefined)
          if (event) yield event
        }
      }
      isOver = true
    } finally {
      if (!isOver) leave.abort()
    }
  }

  /** What a command that succeeds prints. */
  async run(line: string): Promise<string> {
    let [printed, end] = ['', undefined]
    for await (const event of this.start(line)) {
      printed += atob(event.data?.stdout ?? event.data?.stderr ?? '')
      end ??= event.end
    }
    assert.equal(end?.status, 'exit status 0', printed)
    return printed
  }
}

export const startRequest = (line: string, options: object = {}) => {
  const process = { cmd: '/bin/bash', args: ['-l', '-c', line], envs: {} }
  return encodeEnvelope(0, Buffer.from(JSON.stringify({ process, stdin: false, ...options })))
}
