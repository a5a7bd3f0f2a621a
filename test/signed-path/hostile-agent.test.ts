import { afterAll, beforeAll, expect, test } from 'bun:test'
import { randomUUID } from 'node:crypto'
import { mkdtempSync, readFileSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { KiB, limits, MINUTE, MiB } from '../../src/common/limits.ts'
import { refresh } from '../../src/identity/verdict.ts'
import { systemClock } from '../../src/linux/clock.ts'
import { capabilityOf, channelOf, encodeFrame, type Frame, FrameType, payloadOf, typeOf } from '../../src/wire/frame.ts'
import { AGENT_PROTOCOL, operations } from '../../src/wire/operations.ts'
import { Rpc } from '../../src/wire/rpc.ts'
import { endOf, Kind } from '../../src/wire/stream.ts'
import { BareBridge } from '../support/bare-bridge.ts'
import { until } from '../support/until.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-bridges-'))
const CHANNEL = 7

const open = (channel = CHANNEL, tag: number = operations.readFile.code) =>
  encodeFrame(FrameType.open, channel, { tag, payload: '{}', capability: 'berthcap1.secret' })

/** A real bridge, with the test as both its manager and its agent. */
async function managed() {
  const bridge = await BareBridge.start(join(folder, randomUUID()))
  const link = await bridge.connect()
  const violations: unknown[] = []
  const forwarded: Frame[] = []
  const rpc = new Rpc(link, (_, what) => violations.push(what))
  link.onFrame = (frame) => rpc.receive(frame) || forwarded.push(frame)
  link.onClose = (reason) => rpc.close(reason)
  return Object.assign(bridge, { link, call: rpc.call, violations, forwarded })
}

/** The same, open to callers and carrying one stream. */
async function serving() {
  const bridge = await managed()
  await bridge.call('release', undefined)
  await bridge.call('lease', { until: systemClock.uptime() + 10 * MINUTE })
  await bridge.call('open', undefined)
  bridge.link.send(open())
  await until(() => bridge.received.length > 0)
  return bridge
}

let neighbour: Awaited<ReturnType<typeof serving>>
let neighbourOffset = 0

beforeAll(async () => {
  neighbour = await serving()
})

afterAll(async () => {
  await neighbour[Symbol.asyncDispose]()
  rmSync(folder, { recursive: true })
})

async function expectNeighbourServes(): Promise<void> {
  const frame = encodeFrame(FrameType.data, CHANNEL, { tag: Kind.bytes, offset: neighbourOffset, payload: 'honest' })
  neighbourOffset = endOf(frame)
  neighbour.agent.write(frame)
  expect(await until(() => neighbour.forwarded.pop())).toEqual(frame)
}

function altered(change: (frame: Frame) => unknown): Frame {
  const frame = encodeFrame(FrameType.data, CHANNEL, { payload: 'abc' })
  change(frame)
  return frame
}

function records(count: number, size: number, channel = CHANNEL): Buffer {
  const frames: Frame[] = []
  for (let offset = 0; frames.length < count; offset = endOf(frames.at(-1) as Frame)) {
    frames.push(encodeFrame(FrameType.data, channel, { tag: Kind.bytes, offset, payload: Buffer.alloc(size, 1) }))
  }
  return Buffer.concat(frames)
}

const repeated = (frame: Frame, times: number) => Buffer.alloc(frame.length * times, frame)
const bare = (type: FrameType, payload = '') => encodeFrame(type, CHANNEL, { payload })
const closeThen = (bytes: Buffer) => Buffer.concat([bare(FrameType.close, '{}'), bytes])

/** What the agent sends, what the bridge reports, and how many frames pass before the breach. */
const breaches: [string, Buffer, string, number][] = [
  ['a length of 4 GiB', altered((frame) => frame.writeUInt32LE(2 ** 32 - 1, 4)), 'over the limit', 0],
  ['a length one over the limit', altered((frame) => frame.writeUInt32LE(limits.framePayload + 1, 4)), 'the limit', 0],
  ['a frame longer than it says', altered((frame) => frame.writeUInt32LE(1, 4)), 'does not end where', 0],
  ['a capability longer than its frame', altered((frame) => frame.writeUInt16LE(999, 2)), 'its capability', 0],
  ['an offset that is no number', altered((frame) => frame.writeDoubleLE(Number.NaN, 12)), 'not a position', 0],
  ['a frame of an unknown type', altered((frame) => frame.writeUInt8(200)), 'unknown type 200', 0],
  ['a forged refusal', bare(FrameType.refuse, JSON.stringify(refresh('generation'))), 'a frame of type 6', 0],
  ['a forged loss of path', bare(FrameType.detach), 'a frame of type 7', 0],
  ['an open of its own', open(8), 'a frame of type 1', 0],
  ['a renewal', bare(FrameType.renew), 'a frame of type 5', 0],
  ['a sync that nobody asked for', bare(FrameType.sync), 'a frame of type 8', 0],
  ['a call to the manager', bare(FrameType.call, '{"method":"retire"}'), 'a frame of type 9', 0],
  ["a reply in the bridge's name", bare(FrameType.reply, '{}'), 'a frame of type 10', 0],
  ['a flood of idle reports', repeated(bare(FrameType.idle), 10_000), 'a needless report', 0],
  ['a flood of pings', repeated(bare(FrameType.ping), 10_000), 'a frame of type 11', 0],
  ['a flood of zeros', Buffer.alloc(4 * MiB), 'starts with a zero', 0],
  ['a flood of spoiled frames', repeated(bare(FrameType.data).fill(0, 20), 10_000), 'does not end where', 0],
  ['a flood of acknowledgements', repeated(bare(FrameType.ack), 10_000), 'a needless acknowledgement', 1],
  ['a flood of empty records', records(20_000, 0), 'beyond its credit', limits.streamWindow / 128],
  ['a flood on a closed stream', closeThen(records(16, 256 * KiB)), 'frames for no stream', 1],
  ['data for a stream that was never opened', records(1, 1, 99), 'frames for no stream', 0],
  ['data beyond its credit', records(16, 256 * KiB), 'beyond its credit', 4],
  ['the same record again', repeated(records(1, 10), 2), 'beyond its credit', 1],
]

test.each(breaches.map(([name, ...rest]) => [name, rest] as const))(
  'an agent that sends %s ends its own bridge and no other',
  async (_, [bytes, report, allowed]) => {
    await using bridge = await serving()
    bridge.agent.write(bytes)
    await until(() => bridge.hasEnded)
    expect(bridge.violations).toEqual([expect.stringContaining(report)])
    expect(bridge.forwarded).toHaveLength(allowed)
    await expectNeighbourServes()
  },
)

test('an agent that speaks a newer protocol is never released', async () => {
  await using bridge = await managed()
  bridge.answerSync = (request) => {
    const payload = Buffer.concat([payloadOf(request), Buffer.of(AGENT_PROTOCOL + 1)])
    bridge.agent.write(encodeFrame(FrameType.sync, 0, { payload }))
  }
  await expect(bridge.call('release', undefined)).rejects.toMatchObject({ code: 'no_answer' })
  expect(bridge.violations).toEqual([expect.stringContaining('newer than this')])
})

test('nothing passes either way before the manager releases the bridge', async () => {
  await using bridge = await managed()
  bridge.agent.write(records(1, 10))
  await bridge.call('lease', { until: systemClock.uptime() + 10 * MINUTE })
  await bridge.call('open', undefined)
  bridge.link.send(open(1))
  bridge.link.send(open(2, operations.assume.code))
  await bridge.call('release', undefined)
  expect([bridge.received, bridge.forwarded]).toEqual([[], []])
  bridge.link.send(open(3, operations.assume.code))
  expect(channelOf(await until(() => bridge.received[0]))).toBe(3)
})

test('an agent never sees a capability', () => {
  const [opened] = neighbour.received as [Frame]
  expect([capabilityOf(opened), payloadOf(opened).toString()]).toEqual(['', '{}'])
})

test("an agent that stops reading has new operations refused, and does not fill its bridge's memory", async () => {
  await using bridge = await serving()
  bridge.agent.pause()
  const payload = Buffer.alloc(512 * KiB, 1)
  const opens = (8 * limits.guestBacklog) / payload.length
  for (let channel = 100; channel < 100 + opens; channel++) {
    bridge.link.send(encodeFrame(FrameType.open, channel, { tag: operations.stat.code, payload }))
    await bridge.call('identify', undefined)
  }
  const refused = bridge.forwarded.filter((frame) => typeOf(frame) === FrameType.close)
  expect(refused.length).toBeGreaterThan(opens * 0.85)
  expect(payloadOf(refused[0] as Frame).toString()).toContain('limit_reached')
  const peak = /VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${bridge.identity.pid}/status`, 'utf8'))?.[1]
  expect(Number(peak) * KiB).toBeLessThan(6 * limits.guestBacklog)
})

test('a bridge freezes its guest when the lease lapses, with no word from its manager', async () => {
  await using bridge = await managed()
  await bridge.call('release', undefined)
  await bridge.call('lease', { until: systemClock.uptime() + 200 })
  await bridge.call('open', undefined)
  bridge.link.close(new Error('the worker has died'))
  expect(await until(() => bridge.isFrozen)).toBe(true)
})
