import { afterAll, beforeAll, describe, expect, test } from 'bun:test'
import type { Sandbox } from 'e2b'
import { SECOND } from '../../src/common/limits.ts'
import { generateSecrets, Signer } from '../../src/control/signer.ts'
import { type Capability, decodeCapability, encodeCapability } from '../../src/identity/capability.ts'
import type { ExecutionIdentity, Placement, SandboxId, WorkerId } from '../../src/identity/execution.ts'
import { type DenyReason, deny, type RefreshReason, refresh } from '../../src/identity/verdict.ts'
import { expectRefused, expectServed, probe } from '../support/probe.ts'
import { Server } from '../support/server.ts'
import { StandInEdge, type Target } from '../support/stand-in-edge.ts'
import { until } from '../support/until.ts'

let server: Server
let edge: StandInEdge
let sandbox: Sandbox
let target: Target

beforeAll(async () => {
  server = await Server.start()
  edge = new StandInEdge(server)
  sandbox = await server.create()
  target = edge.capture(sandbox)
})

afterAll(async () => {
  edge[Symbol.dispose]()
  await server.close()
})

const signed = (changes: Partial<Capability> = {}) => edge.sign(target, 'makeDirectory', changes)
const presenting = (capability: string) => probe(edge, target, { capability })
const expectDenied = async (capability: string, reason: DenyReason) =>
  expectRefused(await presenting(capability), deny(reason), sandbox)

function partsOf(token: string) {
  const decoded = decodeCapability(token)
  if (!decoded) throw new Error(`${token} is no capability`)
  return decoded
}

test('serves a capability that names the execution in every part', async () => {
  await expectServed(await presenting(signed()), sandbox)
})

describe('a validly signed capability for another execution', () => {
  const placed = (change: Partial<Placement>) => ({ placement: { ...target.execution.placement, ...change } })
  const others: [string, RefreshReason, () => Partial<ExecutionIdentity>][] = [
    ['another generation', 'generation', () => ({ generation: target.execution.generation + 1 })],
    ['another activation', 'activation', () => ({ activation: target.execution.activation + 1 })],
    ['another worker', 'worker', () => placed({ worker: 'elsewhere' as WorkerId })],
    ['another worker boot', 'boot', () => placed({ boot: target.execution.placement.boot - 1 })],
    ['another substrate', 'substrate', () => placed({ substrate: 'kubernetes' })],
    ['another pod', 'pod', () => placed({ podUid: 'some-pod' })],
    ['a sandbox that the worker does not hold', 'no_record', () => ({ sandbox: 'stranger' as SandboxId })],
  ]

  test.each(others)('is not forwarded if it names %s: RefreshRoute (%s)', async (_, reason, change) => {
    const capability = signed({ execution: { ...target.execution, ...change() } })
    await expectRefused(await presenting(capability), refresh(reason), sandbox)
  })

  test('is not forwarded by the worker that a stale address leads to', async () => {
    const worker = target.execution.placement.worker === 'w1' ? 'w2' : 'w1'
    await expectRefused(await probe(edge, target, { worker }), refresh('no_record'), sandbox)
  })
})

describe('forgery', () => {
  test('denies claims that were changed after signing', async () => {
    const { capability, signature } = partsOf(signed({ access: 'read' }))
    await expectDenied(
      encodeCapability({ ...capability, access: 'write' }, () => signature),
      'signature',
    )
  })

  test('denies a changed signature on claims that it has just accepted', async () => {
    const token = signed()
    await expectServed(await presenting(token), sandbox)
    const { capability, signature } = partsOf(token)
    signature.writeUInt8(signature.readUInt8(0) ^ 1)
    await expectDenied(
      encodeCapability(capability, () => signature),
      'signature',
    )
  })

  test("denies a stranger's key, under its own ID and under the real key's", async () => {
    const { key, ...claims } = partsOf(signed()).capability
    const secrets = generateSecrets()
    await expectDenied(new Signer(secrets).sign(claims), 'unknown_key')
    const keys = secrets.keys.map((own) => ({ ...own, id: key }))
    await expectDenied(new Signer({ ...secrets, keys }).sign(claims), 'signature')
  })

  test('denies what is not a capability at all', async () => {
    const token = signed()
    const unknownClaim = signed({ admin: true } as Partial<Capability>)
    for (const text of ['', 'x', token.slice(0, -1), `${token}.`, ` ${token}`, unknownClaim, 'a'.repeat(65_535)]) {
      await expectDenied(text, 'malformed')
    }
  })
})

describe('expiry', () => {
  const issuedAgo = (ms: number) => signed({ expires: Date.now() - ms + 120 * SECOND })

  test('serves a capability just under 135 s old', async () => {
    // A loaded machine may take the last second to deliver it, and that try shows nothing.
    const inTime = await until(async () => {
      const sent = Date.now()
      const probed = await presenting(issuedAgo(134 * SECOND))
      return Date.now() - sent < SECOND ? probed : undefined
    })
    await expectServed(inTime, sandbox)
  })

  test('denies a capability just over 135 s old', async () => {
    await expectDenied(issuedAgo(135 * SECOND + 1), 'expired')
  })

  test('cuts an open stream once its capability lapses, and then denies that capability', async () => {
    const capability = issuedAgo(134 * SECOND)
    const watch = { path: '/tmp', recursive: false, includeEntry: false }
    const { verdict } = await edge.present(target, 'watch', watch, { capability })
    expect(['Detached', 'Deny']).toContain(verdict)
    await expectDenied(capability, 'expired')
  })
})

describe('scope', () => {
  test('denies a capability for another purpose', () => expectDenied(signed({ purpose: 'processes' }), 'purpose'))

  test('denies a write under a capability to read, and serves a read under either', async () => {
    await expectDenied(signed({ access: 'read' }), 'access')
    for (const access of ['read', 'write'] as const) {
      const outcome = await edge.present(target, 'stat', { path: '/tmp' }, { capability: signed({ access }) })
      expect(outcome.verdict).toBe('Accept')
    }
  })

  test("denies the manager's own operations under any capability", async () => {
    const planted = { history: target.history, env: { PLANTED: 'yes' }, keepStreams: true, caCertificate: '' }
    for (const purpose of ['files', 'processes'] as const) {
      const options = { capability: signed({ purpose }) }
      const outcomes = await Promise.all([
        edge.present(target, 'assume', planted, options),
        edge.present(target, 'boot', {}, options),
        edge.present(target, 'exportDisk', { hold: true }, options),
        edge.present(target, 'relieveMemory', { limitMiB: 1 }, options),
      ])
      expect<unknown[]>(outcomes).toEqual(Array(4).fill({ ...deny('purpose'), forwarded: false }))
    }
    expect((await sandbox.commands.run('echo "[$PLANTED]"')).stdout).toBe('[]\n')
  })

  test("denies another edge's capability, and one from this edge's last boot", async () => {
    await expectDenied(signed({ edge: { ...edge.identity, name: 'edge' } }), 'presenter')
    await expectDenied(signed({ edge: { ...edge.identity, boot: edge.identity.boot - 1 } }), 'presenter')
  })
})

describe('a renewal is admitted like an open', () => {
  async function renewedWith(capability: string) {
    const watch = await edge.start(target, 'watch', { path: '/tmp', recursive: false, includeEntry: false })
    await until(() => !watch.stream.isSilent)
    watch.renew(capability)
    return watch.outcome
  }

  test("ends a stream renewed with another sandbox's capability: Deny", async () => {
    const neighbour = await server.create()
    const { worker } = target.execution.placement
    if ((await server.execution(neighbour)).worker !== worker) await server.move(neighbour, worker)
    expect(await renewedWith(edge.sign(edge.capture(neighbour), 'watch'))).toMatchObject(deny('sandbox'))
  })

  test('ends a stream renewed for another purpose or generation', async () => {
    expect(await renewedWith(signed({ purpose: 'processes' }))).toMatchObject(deny('purpose'))
    const execution = { ...target.execution, generation: 99 }
    expect(await renewedWith(signed({ execution }))).toMatchObject(refresh('generation'))
  })
})

test('keeps the verdicts of 6,000 mixed requests on one link apart', async () => {
  const stale = { ...target, execution: { ...target.execution, activation: 99 } }
  const capabilities = [edge.sign(target, 'ping'), edge.sign(stale, 'ping'), 'forged']
  const expected = Array.from({ length: 600 }, (_, i) => ['Accept', 'RefreshRoute', 'Deny'][i % 3])
  for (let round = 0; round < 10; round++) {
    const outcomes = expected.map((_, i) => edge.present(target, 'ping', {}, { capability: capabilities[i % 3] }))
    expect<unknown[]>((await Promise.all(outcomes)).map(({ verdict }) => verdict)).toEqual(expected)
  }
})
