import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { Fleet } from '../../src/control/fleet.ts'
import { openDatabase } from '../../src/control/store/database.ts'
import { systemClock } from '../../src/linux/clock.ts'

const runtime = fc.constantFrom('gvisor', 'firecracker')
const cpuFeatures = fc.subarray(['avx2', 'avx512f', 'model A'])
const offers = fc.array(fc.record({ runtimes: fc.uniqueArray(runtime, { minLength: 1 }), cpuFeatures }), {
  minLength: 1,
  maxLength: 3,
})

test('a snapshot goes only to a worker that has all that it needs, even if another is preferred', async () => {
  const db = await openDatabase(':memory:')
  const fleet = new Fleet(db, systemClock, 3_600_000, () => Promise.reject(new Error('nothing is dialled')))
  const property = fc.asyncProperty(offers, fc.record({ runtime, cpuFeatures }), async (offers, needs) => {
    await db.deleteFrom('workers').execute()
    for (const [index, offer] of offers.entries()) {
      const placement = { worker: `w${index}`, boot: 1, substrate: 'direct' }
      await fleet.renew({
        placement,
        offer,
        address: '',
        slots: 1,
        machine: { addresses: [] },
        premises: { home: '' },
        keyVersions: { oldest: 1 },
      })
    }
    const able = offers.flatMap((offer, index) =>
      offer.runtimes.includes(needs.runtime) &&
      needs.cpuFeatures.every((feature) => offer.cpuFeatures.includes(feature))
        ? `w${index}`
        : [],
    )
    expect((await fleet.choose({ prefer: 'w0', needs }))?.worker).toBeOneOf(able.length > 0 ? able : [undefined])
    expect(Boolean(await fleet.unmet({ needs }))).toBe(able.length === 0)
  })
  await fc.assert(property, { seed: 1, numRuns: 200 })
})
