import { type Clock, every } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { hasExpired } from '../identity/capability.ts'
import type { EdgeIdentity } from '../identity/execution.ts'
import { deny, type Refusal } from '../identity/verdict.ts'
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
import type { Admission, Admitted } from './admission.ts'
import { endsChannel } from './bridge-connection.ts'

/** A stream's passage through this worker. */
interface Passage {
  admitted: Admitted
  operation: number
  bridgeChannel: number
}

/** Serves one authenticated link from the control process: its lifecycle calls, and its edge's streams. */
export function serveNodeApi(
  link: Link,
  edge: EdgeIdentity,
  { service, admission, clock }: { service: WorkerService; admission: Pick<Admission, 'admit'>; clock: Clock },
): void {
  const rpc = new Rpc(link, serve(workerCalls, service))
  const passages = new Map<number, Passage>()

  const turnAway = (channel: number, outcome: Refusal | 'suspended', tag = 0) =>
    link.send(
      outcome === 'suspended'
        ? encodeFrame(FrameType.detach, channel, { tag })
        : encodeFrame(FrameType.refuse, channel, { tag, payload: JSON.stringify(outcome) }),
    )

  const cut = (channel: number, { admitted, bridgeChannel }: Passage, outcome: Refusal | 'suspended') => {
    passages.delete(channel)
    admitted.bridge.forward(bridgeChannel, encodeFrame(FrameType.detach, 0))
    turnAway(channel, outcome)
  }

  const open = (channel: number, frame: Frame) => {
    if (passages.has(channel)) throw new BerthError('protocol', `channel ${channel} is already open`)
    const operation = tagOf(frame)
    const admitted = admission.admit(capabilityOf(frame), edge, operation)
    if (admitted === 'suspended' || 'verdict' in admitted) return turnAway(channel, admitted, NOT_FORWARDED)
    const bridgeChannel = admitted.bridge.open(admitted, frame, (answer) => {
      if (endsChannel(answer)) passages.delete(channel)
      link.send(onChannel(answer, channel))
    })
    passages.set(channel, { admitted, operation, bridgeChannel })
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
