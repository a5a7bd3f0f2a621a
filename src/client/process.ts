import { BerthError } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import type { FromClient, FromServer, Opening } from '../edge/berth/process-messages.ts'
import type { ProcessExit } from '../wire/guest-messages.ts'
import { type BerthClient, NoAnswer, segment } from './client.ts'

type WithoutKey<T> = T extends unknown ? Omit<T, 'key'> : never
export type ProcessRequest = WithoutKey<Opening>

/** A terminal's output is `stdout`. If this returns a promise, the process is held back until that settles. */
type OutputHandler = (bytes: Uint8Array, stream: 'stdout' | 'stderr') => unknown

/** A command or a terminal in a sandbox, over a WebSocket. A move only stalls it. */
export class RemoteProcess {
  readonly #socket: WebSocket
  readonly #started = Promise.withResolvers<number>()
  readonly #exited = Promise.withResolvers<ProcessExit>()
  #output: Promise<unknown> = Promise.resolve()
  #input: Promise<unknown>
  #pendingInputs = 0
  #inputAhead = 0
  #onCredit = () => {}

  /** Its PID. */
  readonly started = this.#started.promise
  /** Settles after the last output has been handled. */
  readonly exited = this.#exited.promise

  constructor(
    client: BerthClient,
    sandbox: string,
    request: ProcessRequest,
    private readonly onOutput: OutputHandler,
  ) {
    this.#input = this.started.catch(() => {})
    this.exited.catch(this.#started.reject)
    const url = `${client.url.replace(/^http/, 'ws')}/berth/v1/sandboxes/${segment('id', sandbox)}/process`
    this.#socket = new WebSocket(url)
    this.#socket.binaryType = 'arraybuffer'
    this.#socket.onopen = () => this.#socket.send(JSON.stringify({ ...request, key: client.key }))
    this.#socket.onmessage = ({ data }) =>
      typeof data === 'string' ? this.#take(JSON.parse(data)) : this.#print(new Uint8Array(data))
    this.#socket.onclose = () => {
      this.#onCredit()
      this.#afterOutput(() => this.#exited.reject(new NoAnswer(client.url, 'the connection failed or was closed')))
    }
  }

  /** Settles once the bytes are on their way. Input to a process that has ended is dropped. */
  write(bytes: Uint8Array<ArrayBuffer>): Promise<unknown> {
    this.#input = this.#input.then(async () => {
      for (let at = 0; at < bytes.length; at += limits.recordPayload) {
        while (
          this.#isOpen &&
          (this.#inputAhead >= limits.streamWindow || this.#pendingInputs >= limits.pendingMessages)
        )
          await new Promise<void>((resolve) => (this.#onCredit = resolve))
        const piece = bytes.subarray(at, at + limits.recordPayload)
        this.#pendingInputs++
        this.#inputAhead += piece.length
        if (this.#isOpen) this.#socket.send(piece)
      }
    })
    return this.#input
  }

  /** Closes its stdin, after what was written before. */
  end(): void {
    void this.#input.then(() => this.#send({ type: 'eof' }))
  }

  resize(cols: number, rows: number): void {
    this.#sendOnceStarted({ type: 'resize', cols, rows })
  }

  signal(signal: number): void {
    this.#sendOnceStarted({ type: 'signal', signal })
  }

  /** Hangs up. The process gets SIGHUP. */
  close(): void {
    this.#socket.close()
  }

  get #isOpen(): boolean {
    return this.#socket.readyState === WebSocket.OPEN
  }

  #take(message: FromServer): void {
    if (message.type === 'started') this.#started.resolve(message.pid)
    else if (message.type === 'ack') {
      this.#pendingInputs--
      this.#inputAhead -= message.bytes
      this.#onCredit()
    } else if (message.type === 'exit') {
      const { type: _, ...exit } = message
      this.#afterOutput(() => this.#exited.resolve(exit))
    } else this.#afterOutput(() => this.#exited.reject(new BerthError(message.reason, message.message)))
  }

  #print(message: Uint8Array): void {
    this.#afterOutput(async () => {
      await this.onOutput(message.subarray(1), message[0] === 2 ? 'stderr' : 'stdout')
      this.#send({ type: 'ack', bytes: message.length - 1 })
    })
  }

  #afterOutput(next: () => unknown): void {
    this.#output = this.#output.then(next).catch((error) => {
      this.#exited.reject(error)
      this.close()
    })
  }

  #sendOnceStarted(message: FromClient): void {
    this.started.then(
      () => this.#send(message),
      () => {},
    )
  }

  #send(message: FromClient): void {
    if (this.#isOpen) this.#socket.send(JSON.stringify(message))
  }
}
