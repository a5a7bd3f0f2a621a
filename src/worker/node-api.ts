import { type Clock, every } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { hasExpired } from '../identity/capability.ts'
import type { EdgeIdentity } from '../identity/execution.ts'
import { accept, deny, type Refusal } from '../identity/verdict.ts'
import { type WorkerService, workerCalls } from '../wire/cluster-calls.ts'
import { serve } from '../wire/contract.ts'
import {
  capabilityOf,
  channelOf,
  encodeFrame,
  type Frame,
  FrameType,
  NOT_FORWARDED,
  onChannel,
  tagOf,
  typeOf,
} from '../wire/frame.ts'
import type { Link } from '../wire/link.ts'
import { Rpc } from '../wire/rpc.ts'
import { requestIdOfOpen } from '../wire/tracing.ts'
import type { Admission, Admitted } from './admission.ts'
import { endsChannel } from './bridge-connection.ts'
import type { Observer, StreamNote } from './observer.ts'

/** A stream's passage through this worker. */
interface Passage {
  admitted: Admitted
  operation: number
  bridgeChannel: number
  note: StreamNote
}

interface Dependencies {
  service: WorkerService
  admission: Pick<Admission, 'admit'>
  observer: Observer
  clock: Clock
}

/** Serves one authenticated link from the control process: its lifecycle calls, and its edge's streams. */
export function serveNodeApi(
  link: Link,
  edge: EdgeIdentity,
  { service, admission, observer, clock }: Dependencies,
): void {
  const rpc = new Rpc(link, observer.calls(serve(workerCalls, service)))
  const passages = new Map<number, Passage>()

  const turnAway = (channel: number, note: StreamNote, outcome: Refusal | 'suspended', tag = 0) => {
    observer.decided(note, outcome)
    link.send(
      outcome === 'suspended'
        ? encodeFrame(FrameType.detach, channel, { tag })
        : encodeFrame(FrameType.refuse, channel, { tag, payload: JSON.stringify(outcome) }),
    )
  }

  const cut = (channel: number, { admitted, bridgeChannel, note }: Passage, outcome: Refusal | 'suspended') => {
    passages.delete(channel)
    admitted.bridge.forward(bridgeChannel, encodeFrame(FrameType.detach, 0))
    turnAway(channel, note, outcome)
  }

  const open = (channel: number, frame: Frame) => {
    if (passages.has(channel)) throw new BerthError('protocol', `channel ${channel} is already open`)
    const [operation, requestId] = [tagOf(frame), requestIdOfOpen(frame)]
    const admitted = admission.admit(capabilityOf(frame), edge, operation)
    if (admitted === 'suspended' || 'verdict' in admitted)
      return turnAway(channel, { requestId }, admitted, NOT_FORWARDED)
    const { sandbox, generation } = admitted.capability.execution
    const note = { requestId, sandbox, generation }
    observer.decided(note, accept)
    const bridgeChannel = admitted.bridge.open(admitted, frame, (answer) => {
      if (endsChannel(answer)) {
        passages.delete(channel)
        observer.ended(note, answer)
      }
      link.send(onChannel(answer, channel))
    })
    passages.set(channel, { admitted, operation, bridgeChannel, note })
  }

  const renew = (channel: number, passage: Passage, frame: Frame) => {
    const admitted = admission.admit(capabilityOf(frame), edge, passage.operation)
    if (admitted === 'suspended' || 'verdict' in admitted) cut(channel, passage, admitted)
    else if (admitted.bridge !== passage.admitted.bridge) cut(channel, passage, deny('sandbox'))
    else passage.admitted = admitted
  }

  link.onFrame = (frame) => {
    if (rpc.receive(frame)) return
    const channel = channelOf(frame)
    if (typeOf(frame) === FrameType.open) return open(channel, frame)
    const passage = passages.get(channel)
    if (!passage) return
    if (typeOf(frame) === FrameType.renew) return renew(channel, passage, frame)
    if (endsChannel(frame)) passages.delete(channel)
    passage.admitted.bridge.forward(passage.bridgeChannel, frame)
  }

  const stopExpiring = every(clock, SECOND, () => {
    const now = clock.now()
    for (const [channel, passage] of passages) {
      if (hasExpired(passage.admitted.capability, now)) cut(channel, passage, 'suspended')
    }
  })

  link.onClose = (reason) => {
    stopExpiring()
    rpc.close(reason)
    for (const [channel, passage] of passages) cut(channel, passage, 'suspended')
  }
}
