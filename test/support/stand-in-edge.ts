import { Socket } from 'node:net'
import { join } from 'node:path'
import { CONTROL_UID } from '../../src/channels/cluster-network.ts'
import { SocketFolder } from '../../src/channels/socket-folder.ts'
import { SocketLink } from '../../src/channels/socket-link.ts'
import { type BerthError, reviveGuestError, toBerthError } from '../../src/common/errors.ts'
import { identityOf } from '../../src/control/lifecycle/machine.ts'
import { Signer } from '../../src/control/signer.ts'
import { CAPABILITY_LIFETIME, type Capability } from '../../src/identity/capability.ts'
import type { EdgeIdentity, ExecutionIdentity, SandboxId } from '../../src/identity/execution.ts'
import type { Refusal } from '../../src/identity/verdict.ts'
import { connectTo } from '../../src/linux/descriptor-passing.ts'
import { asUser } from '../../src/linux/spawn.ts'
import { StreamNumbers } from '../../src/routing/stream-numbers.ts'
import { WorkerChannels } from '../../src/routing/worker-channels.ts'
import { encodeFrame, type Frame, FrameType, jsonOf, NOT_FORWARDED, tagOf, typeOf } from '../../src/wire/frame.ts'
import { LinkPool } from '../../src/wire/link-pool.ts'
import { type Arguments, type OperationName, operations, scopeOf } from '../../src/wire/operations.ts'
import { Kind, readToEnd, Stream } from '../../src/wire/stream.ts'
import type { Server } from './server.ts'
import { keysOf, stateOf } from './stored.ts'

/** An execution as the control plane knew it at one moment. It can still be presented once it is stale. */
export interface Target {
  execution: ExecutionIdentity
  history: string
}

export type Outcome =
  /** The guest answered. `output` is a file's bytes, or a command's stdout. */
  | { verdict: 'Accept'; result: unknown; output: Buffer }
  /** The guest, or its bridge, answered with an error. */
  | { verdict: 'Failed'; error: BerthError }
  /** A verdict, or a lost or suspended path. `forwarded` is false if the hop says that the open went no further. */
  | ((Refusal | { verdict: 'Detached' }) & { forwarded: boolean })

export interface Presentation {
  /** By default, a valid one for the target and the operation. */
  capability?: string
  /** By default, the target's. */
  worker?: string
}

/** Connects to a Unix socket in a folder that this uid need not be able to reach. */
export function connectAs(uid: number, folder: string, name: string): Socket {
  using sockets = new SocketFolder(folder)
  const fd = asUser({ uid, gid: uid, groups: [] }, () => connectTo(sockets.pathOf(name)))
  return new Socket({ fd, readable: true, writable: true })
}

/** Presents any capability to a server's real workers. It holds the server's keys, and repairs no route. */
export class StandInEdge implements Disposable {
  readonly signer: Signer
  readonly #numbers = new StreamNumbers()
  readonly #open = new Set<SocketLink>()
  readonly #links = new LinkPool(
    ({ worker }) => this.dial(worker),
    (link) => new WorkerChannels(link),
  )

  /** A guest forgets the streams of an edge's earlier boot, so two that run at once need different names. */
  constructor(
    private readonly server: Pick<Server, 'dataDir'>,
    readonly identity: EdgeIdentity = { name: 'stand-in', boot: Date.now() },
    secrets = keysOf(server).secrets,
  ) {
    this.signer = new Signer(secrets)
  }

  capture({ sandboxId }: { sandboxId: string }): Target {
    const state = stateOf(this.server, { sandboxId })
    return { execution: identityOf(sandboxId as SandboxId, state), history: state.history }
  }

  /** A capability that is right for the operation, but for `changes`. */
  sign({ execution }: Target, name: OperationName, changes: Partial<Capability> = {}): string {
    const { scope } = operations[name]
    const granted = scope === 'manager' ? ({ purpose: 'processes', access: 'write' } as const) : scope
    const expires = Date.now() + CAPABILITY_LIFETIME
    return this.signer.sign({ execution, edge: this.identity, ...granted, expires, ...changes })
  }

  /** Runs one operation to its end. All that go to one worker share a link, which is dialled again if it closes. */
  async present<Name extends OperationName>(
    target: Target,
    name: Name,
    args: Arguments[Name],
    options: Presentation = {},
  ): Promise<Outcome> {
    return (await this.start(target, name, args, options)).outcome
  }

  /** Like `present`, for a test that acts while the stream is open. */
  async start<Name extends OperationName>(
    target: Target,
    operation: Name,
    args: Arguments[Name],
    { worker = target.execution.placement.worker, ...presented }: Presentation = {},
  ) {
    const scope = operation === 'joinPort' ? scopeOf('joinPort', args as Arguments['joinPort']) : {}
    const capability = presented.capability ?? this.sign(target, operation, scope)
    const { sandbox, placement } = target.execution
    const { link, users } = await this.#links.get({ worker: worker as typeof placement.worker, address: '' })
    const stream = new Stream()
    let ending: Outcome | undefined
    const channel = users.add({
      onFrame(frame) {
        if (typeOf(frame) === FrameType.data || typeOf(frame) === FrameType.ack) return stream.receive(frame)
        ending ??= outcomeOf(frame)
        stream.abort(new Error('the path ended'))
      },
    })
    const number = this.#numbers.take(sandbox)
    const floor = this.#numbers.floor(sandbox)
    const payload = JSON.stringify({
      name: { edge: this.identity, number, attempt: 1, floor, history: target.history },
      args,
    })
    link.send(encodeFrame(FrameType.open, channel, { tag: operations[operation].code, payload, capability }))
    stream.attach(link, channel)

    const output: Buffer[] = []
    const outcome = readToEnd(stream, ({ kind, payload }) => kind === Kind.bytes && output.push(payload))
      .then((result): Outcome => ({ verdict: 'Accept', result, output: Buffer.concat(output) }))
      .catch((error): Outcome => ending ?? { verdict: 'Failed', error: toBerthError(error) })
      .finally(() => {
        link.sendLater(encodeFrame(FrameType.close, channel))
        users.delete(channel)
        this.#numbers.settle(sandbox, number)
      })
    const renew = (capability: string) => link.send(encodeFrame(FrameType.renew, channel, { capability }))
    return { stream, outcome, renew }
  }

  /** A new link to a worker, greeted as the control process would. */
  dial(worker: string): Promise<SocketLink> {
    return new Promise((resolve, reject) => {
      const link = new SocketLink(connectAs(CONTROL_UID, join(this.server.dataDir, 'sockets'), `${worker}.sock`))
      this.#open.add(link)
      link.socket.once('close', () => this.#open.delete(link))
      link.onClose = reject
      link.onFrame = () => resolve(link)
      link.send(encodeFrame(FrameType.call, 0, { payload: JSON.stringify({ role: 'control', edge: this.identity }) }))
    })
  }

  [Symbol.dispose](): void {
    for (const link of this.#open) link.close(new Error('the test is over'))
  }
}

function outcomeOf(frame: Frame): Outcome {
  if (typeOf(frame) === FrameType.close) return { verdict: 'Failed', error: reviveGuestError(jsonOf(frame)) }
  const forwarded = tagOf(frame) !== NOT_FORWARDED
  return { ...(typeOf(frame) === FrameType.refuse ? (jsonOf(frame) as Refusal) : { verdict: 'Detached' }), forwarded }
}
