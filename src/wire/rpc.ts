import { BerthError, reviveError, toBerthError } from '../common/errors.ts'
import { channelOf, encodeFrame, type Frame, FrameType, jsonOf, onChannel, typeOf } from './frame.ts'
import { ChannelTable, type FrameSink } from './link.ts'

export type Dispatch = (method: string, request: unknown) => unknown

const refuseCalls: Dispatch = () => {
  throw new BerthError('unimplemented', 'this end of the link takes no calls')
}

/** Calls in both directions over a link. A call fails with `no_answer` if the link goes first. */
export class Rpc {
  readonly #waiting = new ChannelTable<PromiseWithResolvers<unknown>>()
  #closed: BerthError | undefined

  constructor(
    private readonly sink: FrameSink,
    private readonly dispatch = refuseCalls,
  ) {}

  readonly call = async (method: string, request: unknown): Promise<unknown> => {
    if (this.#closed) throw this.#closed
    const frame = encodeFrame(FrameType.call, 0, { payload: JSON.stringify({ method, request }) })
    const waiter = Promise.withResolvers<unknown>()
    this.sink.send(onChannel(frame, this.#waiting.add(waiter)))
    return waiter.promise
  }

  /** Returns false for a frame that is neither a call nor a reply. */
  receive(frame: Frame): boolean {
    const type = typeOf(frame)
    if (type !== FrameType.call && type !== FrameType.reply) return false
    const channel = channelOf(frame)
    const { method, request, reply, error } = Object(jsonOf(frame)) as Record<string, unknown>
    if (type === FrameType.call) void this.#answer(channel, String(method), request)
    else {
      const waiter = this.#waiting.get(channel)
      this.#waiting.delete(channel)
      if (error) waiter?.reject(reviveError(error))
      else waiter?.resolve(reply)
    }
    return true
  }

  close(reason: Error): void {
    this.#closed = new BerthError('no_answer', reason.message)
    for (const waiter of this.#waiting.values()) waiter.reject(this.#closed)
    this.#waiting.clear()
  }

  async #answer(channel: number, method: string, request: unknown): Promise<void> {
    const send = (body: object) =>
      this.sink.send(encodeFrame(FrameType.reply, channel, { payload: JSON.stringify(body) }))
    try {
      send({ reply: await this.dispatch(method, request) })
    } catch (error) {
      send({ error: toBerthError(error) })
    }
  }
}
