import { expect, test } from 'bun:test'
import { BerthError } from '../../src/common/errors.ts'
import { MINUTE, SECOND } from '../../src/common/limits.ts'
import { CAPABILITY_LIFETIME } from '../../src/identity/capability.ts'
import { refresh } from '../../src/identity/verdict.ts'
import { readToEnd } from '../../src/wire/stream.ts'
import { caller, failureOf, type Rig, rigged } from './rig.ts'

const revoked = new BerthError('unauthenticated', 'the key has been revoked')

async function openStream(rig: Rig) {
  const result = readToEnd(rig.router.open(caller, 'attachProcess', { process: { pid: 1 } }))
  const arrival = await rig.arrival(1)
  return { result, arrival, guest: arrival.accept() }
}

test(
  'an open stream is authorized again, and renewed in band, before each capability expires',
  rigged(async (rig) => {
    const { arrival } = await openStream(rig)
    await rig.world.sleep(10 * MINUTE)
    const times = [arrival.claims, ...arrival.renewals].map(({ authorizedAt }) => authorizedAt)
    const gaps = times.map((time, index) => (times[index + 1] ?? rig.clock.now()) - time)
    expect(Math.max(...gaps)).toBeLessThan(CAPABILITY_LIFETIME)
    expect(rig.authorizations).toBe(times.length)
    expect(rig.arrivals).toHaveLength(1)
  }),
)

test(
  'revoking a key ends its streams, and its cached routes, before their capabilities expire',
  rigged(async (rig) => {
    const { result } = await openStream(rig)
    rig.failure = revoked
    expect(await failureOf(result)).toBe('unauthenticated')
    expect(rig.world.now).toBeLessThan(CAPABILITY_LIFETIME)
    expect(await failureOf(readToEnd(rig.router.open(caller, 'ping', {})))).toBe('unauthenticated')
    expect(rig.router.isIdle).toBe(true)
  }),
)

test(
  'a stream whose capability lapses in an outage is suspended, and then admitted again',
  rigged(async (rig) => {
    const { result, arrival, guest } = await openStream(rig)
    rig.failure = new Error('the database is not answering')
    await rig.world.sleep(135 * SECOND)
    arrival.detach()
    await rig.world.sleep(MINUTE)
    expect([arrival.renewals, rig.arrivals.length]).toEqual([[], 1])

    const outageEnded = rig.clock.now()
    rig.failure = undefined
    const again = await rig.arrival(2)
    expect(again.claims.authorizedAt).toBeGreaterThanOrEqual(outageEnded)
    again.accept(guest).end('done')
    expect(await result).toBe('done')
  }),
)

test(
  "a renewal for another execution moves the stream only by the worker's verdict",
  rigged(async (rig) => {
    const { arrival } = await openStream(rig)
    rig.generation = 8
    await rig.world.sleep(80 * SECOND)
    expect([arrival.renewals[0]?.generation, rig.arrivals.length]).toEqual([8, 1])
    arrival.refuse(refresh('generation'), { late: true })
    expect((await rig.arrival(2)).claims.generation).toBe(8)
  }),
)

test(
  "a renewal never uses a cached route to an earlier execution than the stream's",
  rigged(async (rig) => {
    await rig.world.sleep(5 * SECOND)
    rig.generation = 8
    const { arrival } = await openStream(rig)
    // Between the entry's going stale and the next round of renewals, a lagging answer takes its place.
    await rig.world.sleep(65 * SECOND)
    rig.generation = 7
    const lagging = rig.router.open(caller, 'ping', {})
    await rig.arrival(2)
    lagging.close()
    rig.generation = 8
    await rig.world.sleep(30 * SECOND)
    expect(new Set(arrival.renewals.map(({ generation }) => generation))).toEqual(new Set([8]))
  }),
)
