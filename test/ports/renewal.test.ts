import { expect, test } from 'bun:test'
import { BerthError } from '../../src/common/errors.ts'
import { MINUTE } from '../../src/common/limits.ts'
import { CAPABILITY_LIFETIME } from '../../src/identity/capability.ts'
import { readToEnd } from '../../src/wire/stream.ts'
import { caller, failureOf, type Rig, rigged } from '../routing/rig.ts'

const PORT = { port: 8000, protocol: 'http' } as const

async function connect(rig: Rig) {
  const result = readToEnd(rig.router.open(caller, 'joinPort', PORT))
  const arrival = await rig.arrival(1)
  return { result, arrival, guest: arrival.accept() }
}

test(
  'a connection that is silent for six minutes stays open, and is renewed for its own port and protocol',
  rigged(async (rig) => {
    const [scopes, { select }] = [[] as unknown[], rig.authority]
    rig.authority.select = (authorization, scope, options) => {
      scopes.push(scope)
      return select(authorization, scope, options)
    }
    const { result, arrival, guest } = await connect(rig)
    await rig.world.sleep(6 * MINUTE)
    expect(arrival.renewals.length).toBeGreaterThanOrEqual((6 * MINUTE) / CAPABILITY_LIFETIME)
    for (const scope of scopes) expect(scope).toMatchObject(PORT)
    guest.end('at last')
    expect(await result).toBe('at last')
  }),
)

test(
  "revoking a key ends the connections that its traffic token opened, within a capability's life",
  rigged(async (rig) => {
    const { result } = await connect(rig)
    rig.failure = new BerthError('permission_denied', 'the key has been revoked')
    expect(await failureOf(result)).toBe('permission_denied')
    expect(rig.world.now).toBeLessThan(CAPABILITY_LIFETIME)
  }),
)
