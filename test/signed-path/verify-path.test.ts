import { afterAll, beforeAll, expect, test } from 'bun:test'
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { closeSync } from 'node:fs'
import { deny } from '../../src/identity/verdict.ts'
import { processChange } from '../../src/linux/process-identity.ts'
import { socketPair } from '../../src/linux/unix-sockets.ts'
import { BRIDGE_UID_BASE } from '../../src/wire/bridge-calls.ts'
import { type Processes, verifyPath } from '../../src/worker/machine/verification.ts'
import { identityOf } from '../support/bare-bridge.ts'
import { until } from '../support/until.ts'

/** A shell that holds a descriptor as its number 3, and runs what it is told. */
async function holder(fd: number) {
  const child = spawn('sh', { stdio: ['pipe', 'pipe', 'inherit', fd] })
  closeSync(fd)
  const tell = async (line: string) => {
    child.stdin?.write(`${line}\n`)
    await once(child.stdout as NodeJS.ReadableStream, 'data')
  }
  await tell('echo')
  const identity = identityOf(child.pid)
  const end = () => child.stdin?.end() && until(() => processChange(identity) === 'has ended')
  return { identity, tell, end }
}

/** Two real processes joined by a socket pair, as a bridge and its runtime are. */
async function joined() {
  const [bridgeEnd, runtimeEnd] = socketPair()
  const [bridge, runtime] = await Promise.all([holder(bridgeEnd), holder(runtimeEnd)])
  const peer = { pid: bridge.identity.pid, uid: BRIDGE_UID_BASE + bridge.identity.pid }
  return {
    ...{ bridge, runtime, peer },
    verify: (changes: Partial<Processes> = {}, from = peer) =>
      verifyPath(from, { bridge: bridge.identity, runtime: runtime.identity, ...changes }),
    [Symbol.asyncDispose]: async () => void (await Promise.all([bridge.end(), runtime.end()])),
  }
}

const denied = (why: string) =>
  expect.objectContaining({ refusal: deny('bridge'), message: expect.stringContaining(why) })
const NOT_THE_RUNTIME = denied('does not lead to the runtime process')

let sound: Awaited<ReturnType<typeof joined>>
beforeAll(async () => {
  sound = await joined()
})
afterAll(() => sound[Symbol.asyncDispose]())

test('accepts the recorded bridge when the recorded runtime holds the far end of its transport', () => {
  expect(() => sound.verify()).not.toThrow()
})

test("denies a listener with another PID, or with the bridge's PID and another uid", () => {
  for (const change of [{ pid: process.pid }, { uid: 0 }, { uid: sound.peer.uid + 1 }]) {
    expect(() => sound.verify({}, { ...sound.peer, ...change })).toThrow(denied('listens where the bridge should'))
  }
})

test('denies a transport to a process that made the socket pair but does not hold it', () => {
  expect(() => sound.verify({ runtime: identityOf(process.pid) })).toThrow(NOT_THE_RUNTIME)
})

test("denies a transport to another sandbox's runtime", async () => {
  await using other = await joined()
  expect(() => sound.verify({ runtime: other.runtime.identity })).toThrow(NOT_THE_RUNTIME)
})

test('denies a transport that was made in another network namespace', async () => {
  const script = `require('node:child_process').spawn('cat', { stdio: [0, 1, 2, 'pipe'] }).on('spawn', function () {
    console.log(this.pid)
  })`
  const maker = spawn('unshare', ['--net', process.execPath, '--eval', script], { env: { PATH: process.env.PATH } })
  try {
    const bridge = identityOf(Number(String(await once(maker.stdout, 'data'))))
    const peer = { pid: bridge.pid, uid: BRIDGE_UID_BASE + bridge.pid }
    expect(() => sound.verify({ bridge }, peer)).toThrow(NOT_THE_RUNTIME)
  } finally {
    maker.stdin.end()
    await once(maker, 'exit')
  }
})

for (const name of ['bridge', 'runtime'] as const) {
  test(`denies a ${name} whose PID now belongs to a process started at another time`, () => {
    const earlier = { ...sound[name].identity, started: identityOf(process.pid).started }
    expect(() => sound.verify({ [name]: earlier })).toThrow(denied(`the ${name} process has another start time`))
  })

  test(`denies a ${name} that has become another program, with the same PID and transport`, async () => {
    await using pair = await joined()
    await pair[name].tell('exec cat /proc/self/comm -')
    expect(() => pair.verify()).toThrow(denied(`the ${name} process runs another executable`))
  })

  test(`denies a ${name} that has let go of the transport`, async () => {
    await using pair = await joined()
    await pair[name].tell('exec 3<&-; echo')
    expect(() => pair.verify()).toThrow(NOT_THE_RUNTIME)
  })

  test(`fails, with no verdict, for a ${name} that has ended`, async () => {
    await using pair = await joined()
    await pair[name].end()
    expect(() => pair.verify()).toThrow(
      expect.objectContaining({ code: 'unavailable', message: `the ${name} process has ended` }),
    )
  })
}
