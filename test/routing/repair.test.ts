import { describe, expect, test } from 'bun:test'
import { BerthError } from '../../src/common/errors.ts'
import { limits, MINUTE, SECOND } from '../../src/common/limits.ts'
import { deny, refresh } from '../../src/identity/verdict.ts'
import { encodeFrame, FrameType } from '../../src/wire/frame.ts'
import { type CallerOperation, operations } from '../../src/wire/operations.ts'
import { readToEnd } from '../../src/wire/stream.ts'
import { caller, failureOf, type Rig, rigged } from './rig.ts'

const stale = refresh('generation')
const write = ({ router }: Rig) => router.open(caller, 'makeDirectory', { path: '/a' })
const read = ({ router }: Rig) => router.open(caller, 'stat', { path: '/a' })

describe('route repair', () => {
  test(
    'RefreshRoute brings one rebuilt attempt, under the same name and the original authorization',
    rigged(async (rig) => {
      const result = readToEnd(write(rig))
      const first = await rig.arrival(1)
      await rig.world.sleep(30 * SECOND)
      rig.generation = 8
      first.refuse(stale)
      const second = await rig.arrival(2)
      second.accept().end('done')
      expect(await result).toBe('done')
      expect(second.claims).toEqual({ generation: 8, authorizedAt: first.claims.authorizedAt })
      expect(second.name).toEqual({ ...first.name, attempt: 2 })
      expect(rig.notes).toEqual(['refusal', 'repair'])

      write(rig)
      expect((await rig.arrival(3)).claims).toEqual(second.claims)
      expect(rig.authorizations).toBe(1)
    }),
  )

  test.each([
    ['Deny', deny('sandbox'), 'denied'],
    ['a RefreshRoute with an unknown reason', { verdict: 'RefreshRoute', reason: 'whim' }, 'protocol'],
    ['an unknown verdict', { verdict: 'Retry', reason: 'generation' }, 'protocol'],
  ])('%s starts no repair', (_, refusal, code) =>
    rigged(async (rig) => {
      const failure = failureOf(readToEnd(read(rig)))
      const first = await rig.arrival(1)
      rig.generation = 8
      first.refuse(refusal)
      expect(await failure).toBe(code)
      await rig.world.sleep(MINUTE)
      expect(rig.arrivals).toHaveLength(1)
    })(),
  )

  test(
    'a guest that words its error as a verdict starts no repair',
    rigged(async (rig) => {
      const failure = failureOf(readToEnd(read(rig)))
      const { link, channel } = await rig.arrival(1)
      rig.generation = 8
      const payload = JSON.stringify({ ...stale, ...new BerthError('unavailable', 'RefreshRoute').toJSON() })
      link.send(encodeFrame(FrameType.close, channel, { payload }))
      expect(await failure).toBe('protocol')
      expect(rig.notes).toEqual([])
    }),
  )

  test(
    'a further attempt is made only for a still newer route, and only within the deadline',
    rigged(async (rig) => {
      const failure = failureOf(readToEnd(write(rig)))
      for (const generation of [7, 8, 9]) {
        rig.generation = generation
        const arrival = await rig.arrival(generation - 6)
        arrival.refuse(stale)
        await rig.world.sleep(10 * SECOND)
      }
      rig.generation = 8
      expect(await failure).toBe('unavailable')
      expect(rig.world.now).toBeWithin(limits.stall, limits.stall + 2 * SECOND)
      expect(rig.arrivals.map(({ claims }) => claims.generation)).toEqual([7, 8, 9])
    }),
  )

  test(
    'resolving a sandbox in transition waits for its next execution',
    rigged(async (rig) => {
      rig.generation = 0
      write(rig)
      await rig.world.sleep(MINUTE)
      expect(rig.arrivals).toEqual([])
      rig.generation = 8
      expect((await rig.arrival(1)).claims.generation).toBe(8)
    }),
  )
})

describe('a failure of transport', () => {
  test(
    'is no refresh signal: the stream resumes at the same execution, from what its reader has consumed',
    rigged(async (rig) => {
      const operation = write(rig)
      const first = await rig.arrival(1)
      const guest = first.accept()
      for (const message of [1, 2]) guest.send(message)
      await operation.next()
      await rig.world.sleep(SECOND)
      first.link.close(new Error('cut'))

      const second = await rig.arrival(2)
      expect([second.claims.generation, second.offset]).toEqual([7, operation.consumed])
      second.accept(guest).end()
      const rest: string[] = []
      await readToEnd(operation, ({ payload }) => rest.push(payload.toString()))
      expect(rest).toEqual(['2'])
      expect(rig.notes).toEqual([])
    }),
  )

  test(
    'does not wake a paused sandbox for an operation that may have reached it',
    rigged(async (rig) => {
      write(rig)
      const first = await rig.arrival(1)
      first.detach()
      await rig.arrival(2)
      expect(rig.wakes).toEqual([true, false])
    }),
  )

  test(
    'that lasts past the deadline leaves the outcome unknown',
    rigged(async (rig) => {
      const failure = failureOf(readToEnd(write(rig)))
      const first = await rig.arrival(1)
      rig.generation = 0
      first.detach()
      expect(await failure).toBe('outcome_unknown')
    }),
  )
})

describe('in another history', () => {
  const rollBack = (rig: Rig) => Object.assign(rig, { generation: 8, history: 'second' })
  const startingOver = ['ping', 'listProcesses', 'readFile', 'stat', 'listDirectory']
  const names = Object.entries(operations).flatMap(([name, { scope }]) => (scope === 'manager' ? [] : name))

  test.each(names)('an unanswered %s starts over only if it changes nothing', (name) =>
    rigged(async (rig) => {
      const failure = failureOf(readToEnd(rig.router.open(caller, name as CallerOperation, {})))
      const first = await rig.arrival(1)
      rollBack(rig)
      first.detach()
      await rig.world.sleep(SECOND)
      if (startingOver.includes(name)) {
        expect(rig.arrivals[1]?.name).toMatchObject({ history: 'second', number: first.name.number + 1 })
      } else expect([await failure, rig.arrivals.length]).toEqual(['outcome_unknown', 1])
    })(),
  )

  test(
    'a read that has begun to answer does not start over',
    rigged(async (rig) => {
      const failure = failureOf(readToEnd(read(rig), () => {}))
      const first = await rig.arrival(1)
      first.accept().send('half')
      rollBack(rig)
      first.refuse(stale, { late: true })
      expect(await failure).toBe('outcome_unknown')
    }),
  )

  test(
    'a write that was never forwarded is made',
    rigged(async (rig) => {
      write(rig)
      const first = await rig.arrival(1)
      rollBack(rig)
      first.refuse(stale)
      expect((await rig.arrival(2)).name.history).toBe('second')
    }),
  )
})
