import { expect, test } from 'bun:test'
import { setImmediate } from 'node:timers/promises'
import fc from 'fast-check'
import { SECOND } from '../../src/common/limits.ts'
import { StartQueue } from '../../src/worker/start-queue.ts'
import { ManualClock } from '../support/manual-clock.ts'
import { holds } from '../support/property.ts'

const steps = fc.array(fc.tuple(fc.constantFrom('ask', 'ask', 'end', 'wait'), fc.nat(SECOND)), { maxLength: 40 })

test('starts take turns in order, a turn ends once or after a second, and nobody waits beside a free one', () =>
  holds(
    fc.asyncProperty(fc.integer({ min: 1, max: 3 }), steps, async (width, steps) => {
      const clock = new ManualClock()
      const queue = new StartQueue(width, clock)
      const given: { number: number; turn: Disposable; ends: number }[] = []
      let asked = 0
      for (const [step, amount] of steps) {
        const chosen = given[amount % given.length]
        if (step === 'wait') clock.advance(Math.min(amount, ...given.map(({ ends }) => left(ends))))
        else if (step === 'ask') {
          const number = asked++
          void queue.turn().then((turn) => given.push({ number, turn, ends: clock.now() + SECOND }))
        } else if (chosen) {
          chosen.turn[Symbol.dispose]()
          chosen.ends = 0
        }
        await setImmediate()
        const held = given.filter(({ ends }) => ends > clock.now()).length
        expect(given.map(({ number }) => number)).toEqual([...given.keys()])
        expect(held).toBe(Math.min(width, held + asked - given.length))
      }

      function left(ends: number) {
        return ends > clock.now() ? ends - clock.now() : Infinity
      }
    }),
    200,
  ))
