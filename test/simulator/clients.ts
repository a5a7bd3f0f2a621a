import { BerthError, messageOf } from '../../src/common/errors.ts'
import type { Caller } from '../../src/control/authority.ts'
import type { Operation } from '../../src/routing/operation.ts'
import { AUTHORIZATION_REUSE } from '../../src/routing/route-cache.ts'
import type { Router } from '../../src/routing/router.ts'
import { Kind, readToEnd, type StreamRecord } from '../../src/wire/stream.ts'
import { type Cluster, type Controller, controllerDied, through } from './cluster.ts'
import { type Answer, type Exchange, numbered } from './memory.ts'

/** Whatever befalls the cluster, these would mean that Berth itself went wrong. */
const NEVER = ['internal', 'protocol', 'denied', 'snapshot_unusable']

/** The callers of a run. Each call is traced, and each answer judged. */
export class Clients {
  /** What excuses a failed operation on a guest, besides the death of its own edge. */
  excuse: 'nothing' | 'an absent sandbox' | 'a revoked key' = 'an absent sandbox'
  readonly #pending = new Set<Promise<unknown>>()
  #lastToken = 0

  constructor(private readonly cluster: Cluster) {}

  async finished(): Promise<void> {
    while (this.#pending.size > 0) await Promise.all(this.#pending)
  }

  /** Makes a call through a controller. Resolves to undefined if it fails. */
  call<T>(
    what: string,
    via: Controller,
    mayFail: (error: BerthError) => boolean,
    work: () => Promise<T>,
  ): Promise<T | undefined> {
    const { world } = this.cluster
    if (!via.process.isAlive || via.process.isStopped || !via.isReady) return Promise.resolve(undefined)
    world.note(`> ${what} through ${via.edge.name}`)
    const outcome: Promise<T | undefined> = through(via, work())
      .then(
        (result) => {
          world.note(`< ${what}`)
          return result
        },
        (error) => {
          const isFair =
            error === controllerDied || (error instanceof BerthError && !NEVER.includes(error.code) && mayFail(error))
          world.note(`< ${what} failed: ${messageOf(error)}`)
          world.check(isFair, 'no client sees a needless error', `${what}: ${messageOf(error)}`)
          return undefined
        },
      )
      .finally(() => this.#pending.delete(outcome))
    this.#pending.add(outcome)
    return outcome
  }

  read(caller: Caller) {
    return this.#operate('read', caller, (router) => router.open(caller, 'stat', { path: '/' }))
  }

  write(caller: Caller) {
    const path = `t${++this.#lastToken}`
    return this.#operate(`write ${path}`, caller, (router) => router.open(caller, 'makeDirectory', { path }))
  }

  /** Streams both ways. Calls `onRecord` for each record that comes. */
  async exchange(caller: Caller, shape: Omit<Exchange, 'token'>, onRecord?: () => void) {
    const { world, oracle } = this.cluster
    const token = `t${++this.#lastToken}`
    const command = { cmd: JSON.stringify({ ...shape, token }), args: [], envs: {} }
    const open = (router: Router, { process }: Controller) => {
      const operation = router.open(caller, 'startProcess', { command, stdin: true })
      const write = (index: number) => {
        if (operation.isAborted) return
        if (index === shape.count) return operation.end()
        operation.write(Kind.bytes, numbered(index, shape.size))
        process.after(shape.gapMs * world.random.between(0.5, 1.5), () => write(index + 1))
      }
      write(0)
      return operation
    }
    let expected = 0
    const answer = await this.#operate(`exchange ${token}`, caller, open, async ({ payload }) => {
      oracle.data.record(token, expected++, payload.readUInt32LE())
      onRecord?.()
      // A reader that lags has received more than it has consumed when its path fails.
      if (world.random.chance(0.1)) await world.sleep(world.random.span(1, 300))
    })
    if (answer) oracle.data.record(token, expected, shape.count)
    return answer
  }

  #operate(
    what: string,
    { sandbox }: Caller,
    open: (router: Router, via: Controller) => Operation,
    onRecord?: (record: StreamRecord) => unknown,
  ): Promise<Answer | undefined> {
    const { world, oracle, controllers } = this.cluster
    const via = world.random.pick(controllers)
    const started = world.now
    const mayFail = ({ code }: BerthError) => {
      if (this.excuse !== 'an absent sandbox') return this.excuse === 'a revoked key'
      // A cached route may have sent it to a history that had already ended, with no way to learn that it never ran.
      return oracle.states.wasAbsentSince(sandbox, started - (code === 'outcome_unknown' ? AUTHORIZATION_REUSE : 0))
    }
    return this.call(`${what} on ${sandbox}`, via, mayFail, async () => {
      const judge = oracle.data.expect(sandbox)
      const operation = open(via.router, via)
      const answer = (await readToEnd(operation, onRecord).finally(() => operation.close())) as Answer
      judge(answer)
      return answer
    })
  }
}
