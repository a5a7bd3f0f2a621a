import { BerthError, reviveGuestError } from '../common/errors.ts'
import type { Refusal } from '../identity/verdict.ts'
import type { BridgeCalls } from '../wire/bridge-calls.ts'
import { serve } from '../wire/contract.ts'
import { channelOf, encodeFrame, type Frame, FrameType, jsonOf, onChannel, typeOf } from '../wire/frame.ts'
import { ChannelTable, type Link } from '../wire/link.ts'
import { type ManagerCalls, managerCalls } from '../wire/manager-calls.ts'
import { type Arguments, type ManagerOperation, type Opening, operations } from '../wire/operations.ts'
import { Rpc } from '../wire/rpc.ts'
import { Stream } from '../wire/stream.ts'
import type { Admitted } from './admission.ts'

/** Takes what comes back on one channel. Any frame but `data` and `ack` is the last. */
type Receiver = (frame: Frame) => void

/** What one of the manager's own streams is aborted with, once it has served. */
export const finished = new Error('the operation has finished')

export const endsChannel = (frame: Frame) => typeOf(frame) !== FrameType.data && typeOf(frame) !== FrameType.ack

/** The manager's verified link to one bridge. Its streams end with it: it never reconnects. */
export class BridgeConnection {
  readonly #receivers = new ChannelTable<Receiver>()
  readonly #rpc: Rpc

  constructor(
    private readonly link: Link,
    service: ManagerCalls,
    onClose: () => void,
  ) {
    this.#rpc = new Rpc(link, serve(managerCalls, service))
    link.onFrame = (frame) => this.#rpc.receive(frame) || this.#deliver(frame)
    link.onClose = (reason) => {
      this.#rpc.close(reason)
      this.cancelStreams()
      onClose()
    }
  }

  /** Unlike a call to another machine, one that loses its bridge has failed for certain. */
  call<Method extends keyof BridgeCalls>(method: Method, ...[request]: Parameters<BridgeCalls[Method]>) {
    return this.#rpc.call(method, request).catch((error) => {
      throw new BerthError('unavailable', `the sandbox's bridge failed: ${error.message}`)
    }) as ReturnType<BridgeCalls[Method]>
  }

  /** Forwards a caller's open, which only admission can vouch for, and returns its channel here. */
  open(_proof: Admitted, frame: Frame, receiver: Receiver): number {
    const channel = this.#receivers.add(receiver)
    this.link.send(onChannel(frame, channel))
    return channel
  }

  forward(channel: number, frame: Frame): void {
    if (endsChannel(frame) ? this.#receivers.delete(channel) : this.#receivers.has(channel)) {
      this.link.send(onChannel(frame, channel))
    }
  }

  /** Starts one of the manager's own operations. Aborting the stream closes it. */
  operate<Name extends ManagerOperation>(name: Name, args: Arguments[Name]): Stream {
    const stream = new Stream()
    const channel = this.#receivers.add((frame) => {
      try {
        if (typeOf(frame) === FrameType.close) throw reviveGuestError(jsonOf(frame))
        if (endsChannel(frame)) throw new BerthError('unavailable', 'the sandbox was cut off')
        stream.receive(frame)
      } catch (error) {
        stream.abort(error as Error)
      }
    })
    const payload = JSON.stringify({ args } satisfies Opening)
    this.link.send(encodeFrame(FrameType.open, channel, { tag: operations[name].code, payload }))
    stream.attach(this.link, channel)
    stream.whenAborted(() => this.forward(channel, encodeFrame(FrameType.close, 0)))
    return stream
  }

  /** Stops every stream's input and output: with a verdict, or else as a failure of the transport. */
  cancelStreams(refusal?: Refusal): void {
    for (const channel of [...this.#receivers.keys()]) {
      this.link.send(encodeFrame(FrameType.detach, channel))
      this.#deliver(
        refusal
          ? encodeFrame(FrameType.refuse, channel, { payload: JSON.stringify(refusal) })
          : encodeFrame(FrameType.detach, channel),
      )
    }
  }

  close(): void {
    this.link.close(new Error('the manager closed the connection'))
  }

  #deliver(frame: Frame): void {
    const channel = channelOf(frame)
    const receiver = this.#receivers.get(channel)
    if (endsChannel(frame)) this.#receivers.delete(channel)
    receiver?.(frame)
  }
}
