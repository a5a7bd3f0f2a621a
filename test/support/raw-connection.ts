import { connect, type Socket } from 'node:net'
import { connect as connectTls } from 'node:tls'
import { until } from './until.ts'

/** A connection to the edge on which a test chooses, and sees, every byte. Text is in Latin-1. */
export class RawConnection implements Disposable {
  readonly socket: Socket
  text = ''
  /** How the other side's sending ended, once it has. */
  ending: 'end' | 'reset' | undefined

  constructor(url: string, first = '') {
    const { protocol, hostname: host, port } = new URL(url)
    const options = { host, port: Number(port), allowHalfOpen: true, noDelay: true }
    this.socket = (protocol === 'https:' ? connectTls(options) : connect(options))
      .on('data', (bytes: Buffer) => (this.text += bytes.toString('latin1')))
      .on('end', () => (this.ending ??= 'end'))
      .on('error', () => (this.ending ??= 'reset'))
    this.send(first)
  }

  /** All that answers those bytes, up to the connection's end. */
  static async exchange(url: string, request: string): Promise<string> {
    using connection = new RawConnection(url, request)
    await connection.ended()
    return connection.text
  }

  send(text: string): void {
    this.socket.write(text, 'latin1')
  }

  /** Takes what has come up to the end of `mark`. */
  async through(mark: string): Promise<string> {
    await until(() => this.text.includes(mark) || this.ending)
    const at = this.text.indexOf(mark)
    if (at < 0) throw new Error(`the connection ended without ${JSON.stringify(mark)}: ${this.text.slice(0, 500)}`)
    const taken = this.text.slice(0, at + mark.length)
    this.text = this.text.slice(taken.length)
    return taken
  }

  head(): Promise<string> {
    return this.through('\r\n\r\n')
  }

  ended(): Promise<'end' | 'reset'> {
    return until(() => this.ending)
  }

  [Symbol.dispose](): void {
    this.socket.destroy()
  }
}
