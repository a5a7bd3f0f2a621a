import { describe, expect, test } from 'bun:test'
import fc from 'fast-check'
import { generateSecrets, Signer } from '../../src/control/signer.ts'
import { type Capability, checkUse, encodeCapability } from '../../src/identity/capability.ts'
import { ExecutionIdentity } from '../../src/identity/execution.ts'
import { Verifier } from '../../src/identity/key-bundle.ts'
import { accesses, purposes } from '../../src/identity/scope.ts'
import { compare, deny, refresh } from '../../src/identity/verdict.ts'
import { holds } from '../support/property.ts'

const executions = (name: fc.Arbitrary<string>, counter: fc.Arbitrary<number>) =>
  fc
    .record({
      sandbox: name,
      generation: counter,
      activation: counter,
      placement: fc.record(
        { worker: name, boot: counter, substrate: fc.constantFrom('direct', 'kubernetes'), podUid: name },
        { requiredKeys: ['worker', 'boot', 'substrate'] },
      ),
    })
    .map((fields) => ExecutionIdentity.parse(fields))

/** From so few values that pairs often agree in all parts but one. */
const nearby = executions(fc.constantFrom('a', 'b'), fc.constantFrom(1, 2))
const name = fc.stringMatching(/^[a-z0-9][a-z0-9-]{0,62}$/, { size: 'max' })
const counter = fc.integer({ min: 1, max: Number.MAX_SAFE_INTEGER })
const scope = { purpose: fc.constantFrom(...purposes), access: fc.constantFrom(...accesses) }
const claims: fc.Arbitrary<Omit<Capability, 'key'>> = fc.record({
  execution: executions(name, counter),
  edge: fc.record({ name, boot: counter }),
  expires: fc.integer({ min: 0, max: 2 ** 45 }),
  ...scope,
})

describe('the comparator', () => {
  const partsOf = ({ generation, activation, placement }: ExecutionIdentity): Record<string, unknown> => ({
    ...{ generation, activation, ...placement },
    pod: placement.podUid,
  })

  test('accepts only the same execution, denies only another sandbox, and names a part that differs', () => {
    const seen = new Set<string>()
    holds(
      fc.property(nearby, nearby, (selected, reached) => {
        const outcome = compare(selected, reached)
        seen.add('reason' in outcome ? outcome.reason : outcome.verdict)
        expect(outcome.verdict === 'Accept').toBe(Bun.deepEquals(selected, reached))
        expect(outcome.verdict === 'Deny').toBe(selected.sandbox !== reached.sandbox)
        if (outcome.verdict !== 'RefreshRoute') return
        expect(partsOf(selected)[outcome.reason]).not.toBe(partsOf(reached)[outcome.reason])
      }),
      5000,
    )
    expect(seen).toEqual(
      new Set(['Accept', 'sandbox', 'generation', 'worker', 'boot', 'substrate', 'pod', 'activation']),
    )
  })

  test('asks for a fresh route where there is no record', () =>
    holds(fc.property(nearby, (selected) => expect(compare(selected, undefined)).toEqual(refresh('no_record')))))
})

describe('a capability', () => {
  const signer = new Signer(generateSecrets())
  const verifier = new Verifier()
  verifier.install(signer.bundle)

  test('verifies as the very claims that were signed', () =>
    holds(
      fc.property(claims, (signed) => {
        expect<unknown>(verifier.verify(signer.sign(signed))).toEqual({ ...signed, key: expect.any(String) })
      }),
    ))

  test('is denied after any one character is changed, added or removed', () => {
    const character = fc.oneof(fc.stringMatching(/^[\w.=+/-]?$/), fc.string({ unit: 'binary-ascii', maxLength: 1 }))
    // Counted from the end too, where base64 has bits to spare.
    const place = fc.oneof(fc.nat(900), fc.integer({ min: -3, max: -1 }))
    holds(
      fc.property(claims, place, character, fc.nat(1), (signed, at, added, removed) => {
        const token = signer.sign(signed)
        const edited = [...token].toSpliced(at, removed, added).join('')
        fc.pre(edited !== token)
        expect(verifier.verify(token)).not.toHaveProperty('verdict')
        expect(verifier.verify(edited)).toHaveProperty('verdict', 'Deny')
      }),
      2000,
    )
  })

  test("is denied under another capability's signature", () =>
    holds(
      fc.property(claims, claims, (first, second) => {
        fc.pre(!Bun.deepEquals(first, second))
        const spliced = signer.sign(first).replace(/[^.]+$/, signer.sign(second).split('.')[2] ?? '')
        expect(verifier.verify(spliced)).toEqual(deny('signature'))
      }),
    ))

  test('that is any other text, or has any other JSON for claims, is denied as malformed', () => {
    const wrapped = fc.jsonValue().map((value) => encodeCapability(value as Capability, () => Buffer.alloc(64)))
    holds(
      fc.property(fc.oneof(fc.string({ unit: 'binary' }), wrapped), (text) => {
        expect(verifier.verify(text)).toEqual(deny('malformed'))
      }),
    )
  })

  test('may be used only in time, by its own edge, for its purpose and within its access', () => {
    const late = fc.oneof(fc.constantFrom(15_000, 15_001), fc.integer({ min: -200_000, max: 30_000 }))
    const edgeChange = fc.constantFrom({}, {}, { name: 'Other' }, { boot: 0 })
    holds(
      fc.property(claims, fc.record(scope), late, edgeChange, (signed, needed, lateBy, change) => {
        const allowed =
          lateBy <= 15_000 &&
          Object.keys(change).length === 0 &&
          needed.purpose === signed.purpose &&
          (needed.access === 'read' || signed.access === 'write')
        const outcome = checkUse({ ...signed, key: '' }, { ...signed.edge, ...change }, needed, signed.expires + lateBy)
        expect(outcome.verdict).toBe(allowed ? 'Accept' : 'Deny')
      }),
      2000,
    )
  })

  test('is trusted only under the newest bundle, in whatever order bundles arrive', () => {
    const signers = [1, 2, 3, 4].map((version) => new Signer({ ...generateSecrets(), version }))
    holds(
      fc.property(claims, fc.array(fc.constantFrom(...signers), { maxLength: 6 }), (signed, arrivals) => {
        const rotating = new Verifier()
        const trusted = () => signers.filter((each) => !('verdict' in rotating.verify(each.sign(signed))))
        let newest = 0
        expect(trusted()).toEqual([])
        for (const { bundle } of arrivals) {
          rotating.install(bundle)
          newest = Math.max(newest, bundle.version)
          expect(trusted().map((each) => each.bundle.version)).toEqual([newest])
        }
      }),
      50,
    )
  })
})
