import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { explain } from '../../src/client/explain.ts'
import type { Event } from '../../src/edge/berth/shapes.ts'
import { denyReasons, refreshReasons } from '../../src/identity/verdict.ts'
import { layOut } from '../../web/sandbox/lane-layout.ts'
import { holds } from '../support/property.ts'

const place = { generation: 1, activation: 1, worker: 'w1' }
const at = new Date(0).toISOString()

test('each reason for a refusal has a sentence of its own, which says whether the request failed', () => {
  const told = (verdict: string, reasons: readonly string[]) =>
    reasons.map((reason) => explain({ at, kind: 'refusal', count: 1, verdict, reason, ...place } as Event))
  const [refreshed, denied] = [told('RefreshRoute', refreshReasons), told('Deny', denyReasons)]
  for (const sentence of refreshed) expect(sentence).toMatch(/^Worker w1 refused .+ a newer route\.$/)
  for (const sentence of denied) expect(sentence).toMatch(/^Worker w1 denied .+ the request failed\.$/)
  expect(new Set([...refreshed, ...denied]).size).toBe(refreshReasons.length + denyReasons.length)
})

test('a repair names both executions, and events that were merged say how many they were', () => {
  const to = { ...place, generation: 2, worker: 'w2' }
  expect(explain({ at, kind: 'repair', count: 3, from: place, to })).toBe(
    'Repaired the route: a request that was refused at execution 1 on w1 went on to execution 2 on w2 (3 times).',
  )
})

test('any timeline is drawn inside its picture, with bars that have width and never overlap', () => {
  const kinds = [
    'starting',
    'running',
    'saving',
    'paused',
    'lost',
    'ended',
    'refusal',
    'repair',
    'egress',
    'out_of_memory',
  ]
  const step = fc.record({
    kind: fc.constantFrom(...kinds),
    worker: fc.constantFrom('w1', 'w2', 'w10'),
    gap: fc.nat(1e9),
  })
  const isDrawnInside = fc.property(fc.array(step, { maxLength: 200, size: 'max' }), (steps) => {
    let now = 0
    const events = [{ kind: 'starting', worker: 'w1', gap: 0 }, ...steps].map(({ kind, worker, gap }) => {
      now += gap
      const where = { ...place, worker }
      return {
        at: new Date(now).toISOString(),
        kind,
        ...(kind === 'repair' ? { from: place, to: where } : where),
      } as Event
    })
    const { lanes, bars, marks } = layOut(events, now)
    const edges = [0, ...bars.flatMap(({ left, right }) => [left, right]), 100]
    expect(edges).toEqual(edges.toSorted((a, b) => a - b))
    expect(bars.filter(({ left, right }) => !(left < right))).toEqual([])
    expect(marks.filter(({ at }) => !(at >= 0 && at < 100))).toEqual([])
    expect([...bars, ...marks].filter(({ lane }) => !lanes[lane])).toEqual([])
  })
  holds(isDrawnInside, 50)
})
