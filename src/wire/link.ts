import type { Frame } from './frame.ts'

export interface FrameSink {
  send(frame: Frame): void
}

/** An ordered, two-way connection that carries frames. Sending on a closed link does nothing. */
export interface Link extends FrameSink {
  /** Like `send`, for a frame that can wait a moment to share a write with the next one. */
  sendLater(frame: Frame): void
  /** Bytes sent that the peer has not taken yet. */
  readonly backlog: number
  /** Throwing here closes the link. */
  onFrame: (frame: Frame) => void
  /** Called once, whoever closed the link. */
  onClose: (reason: Error) => void
  close(reason: Error): void
}

/** Numbers the streams of one link, skipping those in use when the counter wraps. */
export class ChannelTable<T> extends Map<number, T> {
  #last = 0

  add(value: T): number {
    do this.#last = (this.#last % 0xffff_ffff) + 1
    while (this.has(this.#last))
    this.set(this.#last, value)
    return this.#last
  }
}
