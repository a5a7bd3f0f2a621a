import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { SECOND } from '../../src/common/limits.ts'
import { advanced, begun, stageOf } from '../../src/control/rotation.ts'
import type { Secrets } from '../../src/control/signer.ts'
import { CAPABILITY_LIFETIME, CLOCK_SKEW } from '../../src/identity/capability.ts'
import { holds } from '../support/property.ts'

const keyNamed = (id: string) => ({ id, x: '', d: '' })
const signingOf = ({ keys }: Secrets) => keys.at(-1).id
const publishedBy = ({ keys, next }: Secrets) => [...keys, next].map((key) => key?.id)

const step = fc.record({
  kind: fc.constantFrom('rotate', 'advance', 'advance', 'refresh', 'refresh', 'renew', 'renew', 'wait'),
  replica: fc.nat(1),
  worker: fc.nat(1),
  seconds: fc.constantFrom(1, 60, 134, 200),
})

test('in any order of steps, every worker knows every key that a live capability was signed with', () => {
  let completed = 0
  holds(
    fc.property(fc.array(step, { minLength: 100, maxLength: 200 }), (steps) => {
      let stored: Secrets = { version: 1, keys: [keyNamed('first')], tokenSecret: '' }
      const [replicas, workers] = [
        [stored, stored],
        [stored, stored],
      ]
      const lastSigned = new Map<string, number>()
      const oldest = (holders: Secrets[]) => Math.min(...holders.map(({ version }) => version))
      let now = 0
      for (const [index, { kind, replica, worker, seconds }] of steps.entries()) {
        if (kind === 'wait') now += seconds * SECOND
        for (const each of replicas) lastSigned.set(signingOf(each), now)
        const before = stageOf(stored)
        if (kind === 'rotate' && before === 'settled') stored = begun(stored, keyNamed(`key ${index}`))
        if (kind === 'advance')
          stored = advanced(stored, { replicas: oldest(replicas), receivers: oldest(workers) }, now) ?? stored
        if (kind === 'refresh') replicas[replica] = stored
        if (kind === 'renew' && replicas[replica].version > workers[worker].version) workers[worker] = replicas[replica]
        if (before === 'retiring' && stageOf(stored) === 'settled') completed++

        const live = [...lastSigned].filter(([, at]) => now < at + CAPABILITY_LIFETIME + CLOCK_SKEW).map(([id]) => id)
        // A worker that joins now gets any replica's bundle.
        for (const holder of [...workers, ...replicas])
          expect(publishedBy(holder)).toEqual(expect.arrayContaining(live))
      }
    }),
    100,
  )
  expect(completed).toBeGreaterThan(50)
})
