import { sleep } from '../../src/common/clock.ts'
import { MINUTE } from '../../src/common/limits.ts'
import type { Authorization, Route } from '../../src/control/authority.ts'
import type { SandboxId, WorkerId } from '../../src/identity/execution.ts'
import type { Refusal } from '../../src/identity/verdict.ts'
import { Router } from '../../src/routing/router.ts'
import {
  capabilityOf,
  channelOf,
  encodeFrame,
  type Frame,
  FrameType,
  jsonOf,
  NOT_FORWARDED,
  offsetOf,
  typeOf,
} from '../../src/wire/frame.ts'
import type { StreamName } from '../../src/wire/operations.ts'
import { Stream } from '../../src/wire/stream.ts'
import { type End, Wire } from '../simulator/wire.ts'
import { Process, World } from '../simulator/world.ts'

export const caller = { sandbox: 's', token: 'token' }

/** What the rig's capabilities say, in the clear. */
interface Claims {
  generation: number
  authorizedAt: number
}

/** An open as the worker sees it, and the ways to answer it. */
class Arrival {
  readonly claims: Claims
  readonly name: StreamName
  readonly offset: number
  readonly renewals: Claims[] = []
  readonly channel: number

  constructor(
    readonly link: End,
    frame: Frame,
  ) {
    this.claims = JSON.parse(capabilityOf(frame))
    this.name = (jsonOf(frame) as { name: StreamName }).name
    this.offset = offsetOf(frame)
    this.channel = channelOf(frame)
  }

  /** Without `late`, the open never went on towards the guest. */
  refuse(refusal: Refusal | object, { late = false } = {}): void {
    const fields = { tag: late ? 0 : NOT_FORWARDED, payload: JSON.stringify(refusal) }
    this.link.send(encodeFrame(FrameType.refuse, this.channel, fields))
  }

  detach(): void {
    this.link.send(encodeFrame(FrameType.detach, this.channel))
  }

  /** Returns the guest's end of the stream. */
  accept(stream = new Stream()): Stream {
    stream.detach()
    stream.acknowledged(this.offset)
    stream.attach(this.link, this.channel)
    stream.grant()
    return stream
  }
}

/** The real router in virtual time, between a control plane and a worker that the test plays. */
export class Rig {
  readonly clock: Process
  readonly router: Router
  readonly arrivals: Arrival[] = []
  readonly notes: string[] = []
  /** What the control plane says. Generation 0 is a sandbox between executions. */
  generation = 7
  history = 'first'
  failure: Error | undefined
  selectionMs = 0
  authorizations = 0
  readonly wakes: boolean[] = []

  readonly authority = {
    authorize: async (): Promise<Authorization> => {
      if (this.failure) throw this.failure
      this.authorizations++
      return { sandbox: caller.sandbox as SandboxId, at: this.clock.now() }
    },
    select: async ({ sandbox, at }: Authorization, _: unknown, { mayWake }: { mayWake: boolean }) => {
      const { generation, history, selectionMs } = this
      const worker = 'w' as WorkerId
      this.wakes.push(mayWake)
      await sleep(this.clock, selectionMs)
      const route: Route = {
        execution: { sandbox, generation, activation: 1, placement: { worker, boot: 1, substrate: 'direct' } },
        capability: JSON.stringify({ generation, authorizedAt: at } satisfies Claims),
        ...{ history, worker: { worker, address: 'there' } },
      }
      return generation > 0 ? route : undefined
    },
  }

  constructor(readonly world: World) {
    this.clock = new Process(world, 'edge')
    const control = {
      authority: this.authority,
      ledger: { watch: () => () => {} },
      timeline: { note: (_: SandboxId, kind: string) => void this.notes.push(kind) },
    }
    const dialWorker = async () => this.#dial()
    this.router = new Router(control, { edge: { name: 'edge', boot: 1 }, clock: this.clock, dialWorker })
  }

  /** Waits for open number `count`, counted from one. */
  async arrival(count: number): Promise<Arrival> {
    while (this.arrivals.length < count) await this.world.sleep(10)
    return this.arrivals[count - 1] as Arrival
  }

  #dial(): End {
    const { near, far } = new Wire(this.clock, new Process(this.world, 'worker'), 1)
    far.onFrame = (frame) => {
      if (typeOf(frame) === FrameType.open) this.arrivals.push(new Arrival(far, frame))
      if (typeOf(frame) !== FrameType.renew) return
      const arrival = this.arrivals.find(({ link, channel }) => link === far && channel === channelOf(frame))
      arrival?.renewals.push(JSON.parse(capabilityOf(frame)))
    }
    return near
  }
}

/** Makes a test's body out of a story that is told in virtual time. */
export const rigged = (story: (rig: Rig) => Promise<void>) => async () => {
  const world = new World(0)
  await world.run(() => story(new Rig(world)), 20 * MINUTE)
  if (world.violation) throw new Error(world.violation.detail)
}

/** The code of the error that `work` fails with. Bun's `rejects` blocks, which would stop virtual time. */
export const failureOf = (work: Promise<unknown>): Promise<string> =>
  work.then(
    () => 'no failure',
    (error) => error.code,
  )
