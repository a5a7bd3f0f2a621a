import { MINUTE } from '../../src/common/limits.ts'
import { PortApp } from '../support/port-app.ts'
import { until } from '../support/until.ts'
import { Connection } from './connection.ts'
import type { Subject } from './subject.ts'

/** Uses a server in the sandbox through its port: one WebSocket and one HTTP connection, through all the moves. */
export class Visitor {
  #app: PortApp | undefined
  #open: { socket: WebSocket; received: Buffer[]; connection: Connection } | undefined

  constructor(private readonly subject: Subject) {}

  /** Sends text to be echoed, and asks the server which execution it runs in. */
  async send(text: string): Promise<void> {
    this.#open ??= await this.#connect()
    this.#open.socket.send(text)
    await this.subject.perform('reads', this.#open.connection)
  }

  /** All that has been echoed since the last call, once the echo has caught up. */
  async echoed(): Promise<Buffer> {
    this.#open ??= await this.#connect()
    const { socket, received } = this.#open
    socket.send('.')
    await until(() => String(received.at(-1)) === '.' || socket.readyState === WebSocket.CLOSED, { ms: MINUTE })
    return Buffer.concat(received.splice(0).slice(0, -1))
  }

  close(): void {
    const open = this.#open
    this.#open = undefined
    open?.socket.close()
    open?.connection.close()
  }

  async #connect() {
    const { server, sandbox, tally } = this.subject
    this.#app ??= await PortApp.start(server, sandbox)
    const { socket, received } = await this.#app.webSocket()
    socket.onclose = () => {
      if (this.#open?.socket !== socket) return
      tally.fault('dropped', 'the WebSocket closed')
      this.close()
    }
    const connection = new Connection(new URL(server.url), this.#app.headers(), (error) =>
      tally.fault('dropped', error),
    )
    return { socket, received, connection }
  }
}
