import type { Socket } from 'node:net'
import { descriptorOf, widenSocket } from '../linux/unix-sockets.ts'
import { batched } from '../wire/batch.ts'
import { adopt, hold, LARGE, release } from '../wire/buffers.ts'
import { encodeFrame, type Frame, FrameParser, FrameType, tagOf, typeOf } from '../wire/frame.ts'
import type { Link } from '../wire/link.ts'

const LATER_MS = 5
const PING_ANSWER = 1

/** Frames over a socket. All that is sent in one turn of the event loop shares its writes. */
export class SocketLink implements Link {
  onFrame: (frame: Frame) => void = () => {}
  /** Sees each chunk first, and returns the part that holds frames. */
  filter: ((chunk: Buffer) => Buffer | undefined) | undefined

  #parser: FrameParser
  #pending: Frame[] = []
  #flushing = false
  #later: Timer | undefined
  #pinger: Timer | undefined
  #heard = true
  #closed: Error | undefined
  #onClose: (reason: Error) => void = () => {}

  /** A hostile peer's pings go unanswered, to `onFrame` like any other frame, and it may send no padding. */
  constructor(
    readonly socket: Socket,
    private readonly options = { hostile: false },
  ) {
    this.#parser = this.#newParser()
    // TCP sizes its own buffers.
    socket.once('data', () => socket.remotePort || widenSocket(descriptorOf(socket)))
    socket.on('data', (chunk: Buffer) => this.#read(chunk))
    socket.on('error', (error) => this.close(error))
    for (const event of ['end', 'close']) socket.on(event, () => this.close(new Error('the connection was closed')))
  }

  /** A link can close while a promise hands it to its next owner, who must still hear of that. */
  set onClose(listener: (reason: Error) => void) {
    const reason = this.#closed
    if (reason) queueMicrotask(() => listener(reason))
    else this.#onClose = listener
  }

  get backlog(): number {
    return this.socket.writableLength
  }

  send(frame: Frame): void {
    if (this.#closed) return
    hold(frame)
    this.#pending.push(frame)
    // The next hop can start on it, and its bytes are still in the cache.
    if (frame.length >= LARGE) this.#flush()
    else if (!this.#flushing) {
      this.#flushing = true
      setImmediate(this.#flush)
    }
  }

  sendLater(frame: Frame): void {
    if (this.#closed) return
    hold(frame)
    this.#pending.push(frame)
    this.#later ??= setTimeout(() => {
      this.#later = undefined
      this.#flush()
    }, LATER_MS)
  }

  /** Forgets a half-received frame. */
  restartParser(): void {
    this.#parser = this.#newParser()
  }

  /** Closes the link if the peer stays silent for about `ms`, as one that is stopped or cut off does. */
  expectAnswersWithin(ms: number): void {
    if (this.#closed) return
    this.#pinger = setInterval(() => {
      if (!this.#heard) this.close(new Error(`the peer did not answer for ${ms} ms`))
      this.#heard = false
      this.send(encodeFrame(FrameType.ping, 0))
    }, ms)
  }

  close(reason: Error): void {
    if (this.#closed) return
    this.#closed = reason
    clearInterval(this.#pinger)
    this.#pending = []
    this.socket.destroy()
    this.#onClose(reason)
  }

  #newParser(): FrameParser {
    const receive = (frame: Frame) => {
      if (this.#closed) return
      if (typeOf(frame) !== FrameType.ping || this.options.hostile) this.onFrame(frame)
      else if (tagOf(frame) !== PING_ANSWER) this.send(encodeFrame(FrameType.ping, 0, { tag: PING_ANSWER }))
    }
    return new FrameParser(receive, { padding: !this.options.hostile })
  }

  #read(chunk: Buffer): void {
    this.#heard = true
    adopt(chunk)
    try {
      const bytes = this.filter ? this.filter(chunk) : chunk
      if (bytes) this.#parser.push(bytes, { isBorrowed: bytes !== chunk })
    } catch (error) {
      this.close(error as Error)
    }
    release(chunk)
  }

  readonly #flush = (): void => {
    this.#flushing = false
    for (const bytes of batched(this.#pending.splice(0))) {
      this.socket.write(bytes, bytes.length < LARGE ? undefined : () => release(bytes))
    }
  }
}
