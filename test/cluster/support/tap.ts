import { once } from 'node:events'
import { type AddressInfo, connect, createServer } from 'node:net'

/** Passes connections on to a port on loopback, so that a test can act in the middle of a transfer. */
export class Tap {
  #passed = 0
  #trap: { at: number; spring(): void } | undefined
  readonly #server

  constructor(port: number) {
    this.#server = createServer((client) => {
      const upstream = connect(port, '127.0.0.1')
      for (const [from, to] of [
        [client, upstream],
        [upstream, client],
      ] as const) {
        from.on('data', ({ length }) => this.#count(length))
        from.on('error', () => to.destroy()).pipe(to)
      }
    }).unref()
  }

  /** Returns its URL. */
  async listen(): Promise<string> {
    await once(this.#server.listen(0, '127.0.0.1'), 'listening')
    return `http://127.0.0.1:${(this.#server.address() as AddressInfo).port}`
  }

  /** The bytes that pass, both ways, during `work`. */
  async bytesDuring(work: () => Promise<unknown>): Promise<number> {
    const before = this.#passed
    await work()
    return this.#passed - before
  }

  /** Does `act` once this many more bytes have passed, and before any others do. */
  after<T>(bytes: number, act: () => T): Promise<T> {
    return new Promise((resolve) => {
      this.#trap = { at: this.#passed + bytes, spring: () => resolve(act()) }
    })
  }

  #count(bytes: number): void {
    this.#passed += bytes
    const trap = this.#trap
    if (!trap || this.#passed < trap.at) return
    this.#trap = undefined
    trap.spring()
  }
}
