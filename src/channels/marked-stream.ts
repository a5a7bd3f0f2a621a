import { Duplex } from 'node:stream'

const HEADER = 4

/**
 * Carries a TCP connection over a Unix socket, which has no reset. Each piece goes with its length, and an empty one
 * marks the orderly end: a socket that closes without that was cut, even if the process behind it has died.
 */
export class MarkedStream extends Duplex {
  #header: Buffer = Buffer.alloc(0)
  /** Of the piece being read. */
  #left = 0
  #marks = { sent: false, received: false }
  #wanted: (() => void) | undefined

  /** No byte passes, either way, until `mayPass` resolves. */
  constructor(
    private readonly socket: Duplex,
    private readonly mayPass: () => Promise<void> = async () => {},
  ) {
    super({ allowHalfOpen: true })
    this.on('error', () => {})
    this.#receive().catch((error) => this.destroy(error))
  }

  override _read(): void {
    this.#wanted?.()
  }

  override _write(bytes: Buffer, _encoding: string, done: (error?: Error | null) => void): void {
    if (bytes.length === 0) done()
    else this.#send(bytes, done)
  }

  override _final(done: (error?: Error | null) => void): void {
    this.#send(Buffer.alloc(0), done)
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.socket.destroy()
    done(error)
  }

  #send(bytes: Buffer, done: (error?: Error | null) => void): void {
    const piece = Buffer.allocUnsafe(HEADER + bytes.length)
    bytes.copy(piece, piece.writeUInt32BE(bytes.length))
    this.mayPass().then(() => {
      this.#marks.sent = bytes.length === 0
      this.socket.write(piece, done)
    })
  }

  async #receive(): Promise<void> {
    for await (const bytes of this.socket) {
      await this.mayPass()
      const wanted = new Promise<void>((resolve) => (this.#wanted = resolve))
      this.#unpack(bytes)
      if (!this.#marks.received && this.readableLength >= this.readableHighWaterMark) await wanted
    }
    if (!this.#marks.received || !this.#marks.sent) throw new Error('the connection was cut')
  }

  #unpack(chunk: Buffer): void {
    for (let rest = chunk; rest.length > 0 && !this.#marks.received; ) {
      const part = rest.subarray(0, this.#left || HEADER - this.#header.length)
      rest = rest.subarray(part.length)
      if (this.#left > 0) {
        this.#left -= part.length
        this.push(part)
        continue
      }
      this.#header = Buffer.concat([this.#header, part])
      if (this.#header.length < HEADER) return
      this.#left = this.#header.readUInt32BE()
      this.#header = Buffer.alloc(0)
      this.#marks.received = this.#left === 0
      if (this.#marks.received) this.push(null)
    }
  }
}
