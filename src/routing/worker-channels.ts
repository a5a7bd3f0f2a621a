import { channelOf, encodeFrame, type Frame, FrameType } from '../wire/frame.ts'
import { ChannelTable, type Link } from '../wire/link.ts'

interface ChannelUser {
  onFrame(frame: Frame): void
}

/** The edge's link to one worker, shared by the operations that are attached there. */
export class WorkerChannels {
  readonly users = new ChannelTable<ChannelUser>()
  isClosed = false

  constructor(readonly link: Link) {
    link.onFrame = (frame) => this.users.get(channelOf(frame))?.onFrame(frame)
  }

  /** To each operation, the loss of the link is a failure of transport like any other. */
  closed(): void {
    this.isClosed = true
    for (const [channel, user] of [...this.users]) user.onFrame(encodeFrame(FrameType.detach, channel))
  }
}
