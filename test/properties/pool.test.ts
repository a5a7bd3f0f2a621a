import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { HOUR, MiB, SECOND } from '../../src/common/limits.ts'
import { Pool } from '../../src/worker/pool.ts'
import { ManualClock } from '../support/manual-clock.ts'
import { holds } from '../support/property.ts'

const SETTINGS = { size: 2, bytes: 200 * MiB }
const WEIGHTS = { small: 20 * MiB, usual: 32 * MiB, large: 120 * MiB, huge: 300 * MiB }
const blueprint = (image: string) => ({ image, resources: { cpus: 1, memoryMiB: 256, diskMiB: 16 } })

const step = fc.oneof(
  fc.record({ take: fc.constantFrom(...Object.keys(WEIGHTS)) }),
  fc.record({ wait: fc.constantFrom(100, SECOND, 20 * SECOND) }),
  fc.constantFrom('started', 'started', 'failed', 'launch', 'launched', 'died'),
)

class Rig {
  readonly clock = new ManualClock()
  readonly guests = new Set<{ image: string; bytes: number; alive: boolean }>()
  readonly starts: { image: string; outcome: PromiseWithResolvers<never> }[] = []
  readonly launches: (() => void)[] = []
  readonly faults: string[] = []
  readonly pool = new Pool(SETTINGS, this.clock, ({ image }) => {
    if (this.starts.length + this.launches.length > 0) this.faults.push('it started a guest beside other work')
    this.starts.push({ image, outcome: Promise.withResolvers() })
    return this.starts.at(-1).outcome.promise
  })

  finishStart(): void {
    const { image, outcome } = this.starts.shift() ?? {}
    if (!outcome) return
    const destroy = async () => void (this.guests.delete(guest) || this.faults.push('it destroyed one not its own'))
    const guest = { image, bytes: WEIGHTS[image], alive: true, isAlive: () => guest.alive, destroy }
    this.guests.add(guest)
    outcome.resolve(guest as never)
  }

  async wait(ms: number): Promise<void> {
    this.clock.advance(ms)
    for (let turn = 0; turn < 5; turn++) await undefined
  }

  async settle(): Promise<void> {
    for (const end of this.launches.splice(0)) end()
    for (let turn = 0; turn < 12; turn++) await this.wait(11 * SECOND).then(() => this.finishStart())
  }
}

test('the pool hands out each guest once, alive and as asked for, keeps to its bounds, and leaves none behind', () =>
  holds(
    fc.asyncProperty(fc.array(step, { maxLength: 60, size: 'max' }), fc.boolean(), async (steps, isClosed) => {
      const rig = new Rig()
      for (const step of steps) {
        const guest = step.take && rig.pool.take(blueprint(step.take))
        if (guest) expect([guest.image, guest.alive, rig.guests.delete(guest)]).toEqual([step.take, true, true])
        if (step === 'started') rig.finishStart()
        if (step === 'failed') rig.starts.shift()?.outcome.reject(new Error('it did not start'))
        if (step === 'launch') void rig.pool.standAside(() => new Promise<void>((end) => rig.launches.push(end)))
        if (step === 'launched') rig.launches.shift()?.()
        if (step === 'died') for (const guest of [...rig.guests].slice(0, 1)) guest.alive = false
        await rig.wait(step.wait ?? 0)
      }
      if (isClosed) {
        const closed = rig.pool.close()
        rig.finishStart()
        await closed
      } else {
        await rig.settle()
        expect([...rig.guests].reduce((sum, { bytes }) => sum + bytes, 0)).toBeLessThanOrEqual(SETTINGS.bytes)
        for (const alike of Map.groupBy(rig.guests, ({ image }) => image).values())
          expect(alike.length).toBeLessThanOrEqual(SETTINGS.size)
        await rig.wait(HOUR).then(() => rig.settle())
      }
      expect([rig.guests.size, rig.faults]).toEqual([0, []])
    }),
    300,
  ))

test('when the budget is short, each template gets one guest before any gets two, the latest used first', async () => {
  const rig = new Rig()
  for (const image of ['usual', 'small', 'large']) rig.pool.take(blueprint(image))
  await rig.settle()
  expect([...rig.guests].map(({ image }) => image).sort()).toEqual(['large', 'small', 'small', 'usual'])
})

test('a create that comes while a guest is starting does not put the next guest off', async () => {
  const rig = new Rig()
  for (const _ of ['first', 'second']) {
    rig.pool.take(blueprint('usual'))
    await rig.wait(SECOND)
  }
  rig.finishStart()
  await rig.wait(0)
  expect(rig.starts).toHaveLength(1)
})
