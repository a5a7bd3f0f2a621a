import { Duplex } from 'node:stream'
import { BerthError, hasCode } from '../../common/errors.ts'
import type { Operation } from '../../routing/operation.ts'
import { Kind, readToEnd } from '../../wire/stream.ts'

/** A connection to a port in a sandbox, as a socket. A move only stalls it. */
export class PortSocket extends Duplex {
  /** Settles once the guest has connected, or failed to. */
  readonly connected: Promise<unknown>
  readonly #over = Promise.withResolvers<void>()

  constructor(private readonly operation: Operation) {
    // With nothing read ahead, a failure cannot discard bytes that came before it.
    super({ allowHalfOpen: true, readableHighWaterMark: 0 })
    this.connected = operation.next()
    this.connected.catch((error) => this.destroy(error))
    // Its reader may never come back to hear of this.
    operation.whenAborted((reason) => hasCode(reason, 'limit_reached') && this.destroy(reason))
  }

  override async _read(): Promise<void> {
    try {
      await this.connected
      const { kind, payload } = await this.operation.next()
      if (kind === Kind.bytes && payload.length > 0) this.push(payload)
      else if (kind === Kind.message) {
        this.push(null)
        await readToEnd(this.operation)
        this.#over.resolve()
      } else throw new BerthError('protocol', "the sandbox's agent sent something other than a port's bytes")
    } catch (error) {
      this.destroy(error as Error)
    }
  }

  override _write(bytes: Buffer, _encoding: string, done: (error?: Error) => void): void {
    this.operation.write(Kind.bytes, bytes)
    if (this.operation.backlog < 0) done()
    else this.operation.writable().then(() => done(), done)
  }

  override _final(done: (error?: Error) => void): void {
    this.operation.end()
    // Closing before the agent has taken the last bytes would drop them.
    void this.#over.promise.then(() => done())
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.operation.close()
    done(error)
  }

  // What `node:http` calls on its sockets.
  destroySoon = () => this.destroy()
  setKeepAlive = () => this
  setNoDelay = () => this
  setTimeout = () => this
  ref = () => this
  unref = () => this
}
