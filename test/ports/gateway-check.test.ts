import { afterAll, expect, test } from 'bun:test'
import { randomUUID } from 'node:crypto'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { MINUTE } from '../../src/common/limits.ts'
import { generateSecrets, Signer } from '../../src/control/signer.ts'
import type { Capability } from '../../src/identity/capability.ts'
import { ExecutionIdentity } from '../../src/identity/execution.ts'
import { accept, deny, refresh, type Verdict } from '../../src/identity/verdict.ts'
import { systemClock } from '../../src/linux/clock.ts'
import {
  capabilityOf,
  channelOf,
  encodeFrame,
  type Frame,
  FrameType,
  jsonOf,
  NOT_FORWARDED,
  tagOf,
} from '../../src/wire/frame.ts'
import { operations } from '../../src/wire/operations.ts'
import { Rpc } from '../../src/wire/rpc.ts'
import { Kind } from '../../src/wire/stream.ts'
import { BareBridge } from '../support/bare-bridge.ts'
import { until } from '../support/until.ts'

// The test is a manager that checks nothing, in front of a real bridge process.

const folder = mkdtempSync(join(tmpdir(), 'berth-gateway-'))
const signer = new Signer(generateSecrets())
const edge = { name: 'edge', boot: 1 }
const placement = { worker: 'w1', boot: 1, substrate: 'direct' }
const identity = (changes = {}) =>
  ExecutionIdentity.parse({ sandbox: 'a'.repeat(24), generation: 8, activation: 3, placement, ...changes })
const PORT = { port: 8000, protocol: 'http' } as const

const sign = (changes: Partial<Capability> = {}, by = signer) =>
  by.sign({
    execution: identity(),
    edge,
    purpose: 'port',
    access: 'write',
    ...PORT,
    expires: Date.now() + 10 * MINUTE,
    ...changes,
  })

async function startGateway() {
  const bridge = await BareBridge.start(join(folder, randomUUID()))
  const link = await bridge.connect()
  const answers: Frame[] = []
  const rpc = new Rpc(link, () => {})
  link.onFrame = (frame) => rpc.receive(frame) || answers.push(frame)
  const activate = (identity: ExecutionIdentity) =>
    rpc.call('open', { identity, egress: { allow: [], deny: [], inject: [] } })
  await rpc.call('release', undefined)
  await rpc.call('lease', { until: systemClock.uptime() + 10 * MINUTE, keys: signer.bundle })
  await activate(identity())

  let channels = 0
  /** `Accept` means that the open reached the guest. */
  async function present(capability: string, args: unknown = PORT): Promise<Verdict> {
    const channel = ++channels
    const payload = JSON.stringify({ name: { edge, number: channel, attempt: 1, floor: 0, history: 'first' }, args })
    link.send(encodeFrame(FrameType.open, channel, { tag: operations.joinPort.code, payload, capability }))
    const isOurs = (frame: Frame) => channelOf(frame) === channel
    const frame = await until(() => bridge.received.find(isOurs) ?? answers.find(isOurs))
    if (bridge.received.includes(frame)) return accept
    expect(tagOf(frame)).toBe(NOT_FORWARDED)
    return jsonOf(frame) as Verdict
  }
  return Object.assign(bridge, { link, answers, activate, present })
}

const gateway = await startGateway()
afterAll(async () => {
  await gateway[Symbol.asyncDispose]()
  rmSync(folder, { recursive: true })
})

test.each<[string, string, Verdict]>([
  ['an earlier generation', sign({ execution: identity({ generation: 7 }) }), refresh('generation')],
  ['a later generation', sign({ execution: identity({ generation: 9 }) }), refresh('generation')],
  ['an earlier activation', sign({ execution: identity({ activation: 2 }) }), refresh('activation')],
  ['a later activation', sign({ execution: identity({ activation: 4 }) }), refresh('activation')],
  ['another worker', sign({ execution: identity({ placement: { ...placement, worker: 'w2' } }) }), refresh('worker')],
  ['another sandbox', sign({ execution: identity({ sandbox: 'b'.repeat(24) }) }), deny('sandbox')],
  ['another port', sign({ port: 8001 }), deny('port')],
  ['no port', sign({ port: undefined }), deny('port')],
  ['another protocol', sign({ protocol: 'tcp' }), deny('protocol')],
  ['another purpose', sign({ purpose: 'files' }), deny('purpose')],
  ['another edge', sign({ edge: { ...edge, boot: 2 } }), deny('presenter')],
  ['a time that has passed', sign({ expires: Date.now() - MINUTE }), deny('expired')],
  ['another installation', sign({}, new Signer(generateSecrets())), deny('unknown_key')],
])('the gateway alone refuses a capability for %s', async (_, capability, verdict) => {
  const reached = gateway.received.length
  expect(await gateway.present(capability)).toEqual(verdict)
  // Frames keep their order, so anything of the refused open would have come before this one.
  expect(await gateway.present(sign())).toEqual(accept)
  expect(gateway.received.slice(reached).map(capabilityOf)).toEqual([''])
})

test.each(
  [null, {}, { ...PORT, port: '8000' }, { ...PORT, port: 8000 + 0x10000 }, { port: 8000 }].map((args) => [args]),
)('the gateway refuses the arguments %j under a good capability', async (args) => {
  expect(await gateway.present(sign(), args)).toMatchObject({ verdict: 'Deny' })
})

test('a change of activation alone keeps open streams, and new opens need the new identity', async () => {
  await using own = await startGateway()
  expect(await own.present(sign())).toEqual(accept)
  const next = identity({ activation: 4 })
  await own.activate(next)

  const data = encodeFrame(FrameType.data, 1, { tag: Kind.bytes, payload: 'on the old stream' })
  own.link.send(data)
  own.agent.write(data)
  expect([await until(() => own.received[1]), await until(() => own.answers[0])]).toEqual([data, data])
  expect(await own.present(sign())).toEqual(refresh('activation'))
  expect(await own.present(sign({ execution: next }))).toEqual(accept)
})
