import { expect, test } from 'bun:test'
import { SECOND } from '../../src/common/limits.ts'
import type { Scope } from '../../src/identity/scope.ts'
import { AUTHORIZATION_REUSE, RouteCache } from '../../src/routing/route-cache.ts'
import { caller, type Rig, rigged } from './rig.ts'

const scope: Scope = { purpose: 'files', access: 'read' }

/** A cache that holds a route to generation 7. */
async function warm(rig: Rig) {
  const cache = new RouteCache(rig.authority, rig.clock)
  const lookup = { caller, scope, mayWake: true }
  const previous = await cache.resolve(lookup)
  const repair = (generation: number, selectionMs = 0) => {
    Object.assign(rig, { generation, selectionMs })
    return cache.resolve({ ...lookup, previous, refused: previous?.route.execution })
  }
  return { cache, previous, repair, cached: () => cache.peek(caller, scope)?.route.execution.generation }
}

test(
  'a repair replaces the entry only if that is still the refused one',
  rigged(async (rig) => {
    const { repair, cached } = await warm(rig)
    const slow = repair(8, SECOND)
    await repair(9)
    expect((await slow)?.route.execution.generation).toBe(8)
    expect(cached()).toBe(9)
  }),
)

test(
  'an eviction removes the failed selection, and not one that has replaced it',
  rigged(async (rig) => {
    const { cache, previous, repair, cached } = await warm(rig)
    const repaired = await repair(8)
    cache.evict(caller, scope, previous)
    expect(cached()).toBe(8)
    cache.evict(caller, scope, repaired)
    expect(cached()).toBeUndefined()
  }),
)

test(
  'an entry ages from its authorization, whatever hits and repairs come between',
  rigged(async (rig) => {
    const { repair, cached } = await warm(rig)
    await rig.world.sleep(AUTHORIZATION_REUSE - SECOND)
    await repair(8)
    expect(cached()).toBe(8)
    await rig.world.sleep(SECOND)
    expect(cached()).toBeUndefined()
  }),
)

test(
  'an entry serves no other token, sandbox or scope',
  rigged(async (rig) => {
    const { cache } = await warm(rig)
    expect(cache.peek({ ...caller, token: 'other' }, scope)).toBeUndefined()
    expect(cache.peek({ sandbox: 'st', token: 'oken' }, scope)).toBeUndefined()
    expect(cache.peek(caller, { ...scope, access: 'write' })).toBeUndefined()
    expect(cache.peek(caller, { ...scope, purpose: 'processes' })).toBeUndefined()
  }),
)
