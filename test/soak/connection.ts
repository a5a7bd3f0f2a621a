import { connect, type Socket } from 'node:net'
import { MINUTE } from '../../src/common/limits.ts'

export interface Reply {
  status: number
  body: Buffer
}

export class Dropped extends Error {}

/** Longer than the edge waits for an execution, so that only a true hang reaches it. */
const SILENCE = 3 * MINUTE

/** One keep-alive HTTP/1.1 connection. Unlike `fetch` it costs little, and it never hides a drop by retrying. */
export class Connection {
  readonly #headers: string
  #socket: Socket | undefined
  #received: Buffer = Buffer.alloc(0)
  #waiting: PromiseWithResolvers<Reply> | undefined

  constructor(
    private readonly url: URL,
    headers: Record<string, string>,
    private readonly onDrop: (error: Dropped) => void,
  ) {
    const lines = Object.entries({ host: url.host, ...headers }).map(([name, value]) => `${name}: ${value}\r\n`)
    this.#headers = lines.join('')
  }

  get(path: string): Promise<Reply> {
    return this.#send(`GET ${path} HTTP/1.1\r\n${this.#headers}\r\n`)
  }

  /** The body is in Latin-1. If it is shorter than `length`, `more` sends the rest. */
  post(path: string, type: string, body: string, length = body.length): Promise<Reply> {
    return this.#send(
      `POST ${path} HTTP/1.1\r\n${this.#headers}content-type: ${type}\r\ncontent-length: ${length}\r\n\r\n${body}`,
    )
  }

  more(bytes: Buffer): void {
    this.#socket?.write(bytes)
  }

  close(): void {
    this.#socket?.removeAllListeners('close').destroy()
    this.#socket = undefined
  }

  #send(request: string): Promise<Reply> {
    this.#socket ??= this.#connect()
    this.#socket.write(request, 'latin1')
    this.#waiting = Promise.withResolvers()
    return this.#waiting.promise
  }

  #connect(): Socket {
    const socket = connect({ host: this.url.hostname, port: Number(this.url.port), noDelay: true })
    let reason = 'the server closed the connection'
    return socket
      .setTimeout(SILENCE, () => socket.destroy(new Error('the server fell silent')))
      .on('error', (error) => (reason = error.message))
      .on('data', (bytes: Buffer) => {
        this.#received = this.#received.length > 0 ? Buffer.concat([this.#received, bytes]) : bytes
        const reply = parseReply(this.#received)
        if (!reply) return
        this.#received = Buffer.alloc(0)
        this.#waiting?.resolve(reply)
      })
      .on('close', () => {
        const error = new Dropped(reason)
        this.#socket = undefined
        this.#received = Buffer.alloc(0)
        this.onDrop(error)
        this.#waiting?.reject(error)
      })
  }
}

/** Undefined until the reply is whole. */
function parseReply(bytes: Buffer): Reply | undefined {
  let at = bytes.indexOf('\r\n\r\n') + 4
  if (at < 4) return undefined
  const head = bytes.toString('latin1', 0, at)
  const status = Number(head.slice(9, 12))
  const length = /^content-length: (\d+)/im.exec(head)?.[1]
  if (length) return bytes.length < at + Number(length) ? undefined : { status, body: bytes.subarray(at) }
  for (const chunks: Buffer[] = []; ; ) {
    const start = bytes.indexOf('\r\n', at) + 2
    if (start < 2) return undefined
    const size = Number.parseInt(bytes.toString('latin1', at, start), 16)
    at = start + size + 2
    if (at > bytes.length) return undefined
    if (size === 0) return { status, body: Buffer.concat(chunks) }
    chunks.push(bytes.subarray(start, start + size))
  }
}
