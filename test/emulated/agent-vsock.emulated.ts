import { afterAll, expect, test } from 'bun:test'
import { spawn } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { closeSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { MiB } from '../../src/common/limits.ts'
import { run } from '../../src/common/run.ts'
import { readSome, setNonBlocking, WOULD_BLOCK, writeSome } from '../../src/linux/descriptors.ts'
import { libc } from '../../src/linux/libc.ts'
import { vsockAddress, vsockSocket } from '../../src/linux/vsock.ts'
import { channelOf, encodeFrame, type Frame, FrameParser, FrameType } from '../../src/wire/frame.ts'
import { AGENT_GREETING, AGENT_VSOCK_PORT, BUN_FLAGS } from '../../src/wire/guest-layout.ts'
import { ChannelTable } from '../../src/wire/link.ts'
import { type OperationName, operations } from '../../src/wire/operations.ts'
import { Kind, readToEnd, Stream } from '../../src/wire/stream.ts'
import { SyncScanner, syncRequest } from '../../src/wire/sync.ts'
import { seededBytes } from '../support/seeded.ts'
import { until } from '../support/until.ts'

// The real agent on the kernel's own AF_VSOCK, over its loopback transport. It changes the machine that it runs on.
if (!process.env.BERTH_EMULATED) throw new Error('this runs only inside the emulated machine: npm run test:vsock')

const LOCAL_CID = 1
await run(['modprobe', 'vsock_loopback'])

function startAgent(hostCid: number) {
  const program = [process.execPath, ...BUN_FLAGS, join(import.meta.dir, '../../src/main/agent.ts')]
  const asInit = ['--pid', '--fork', '--kill-child', '--mount-proc']
  return spawn('unshare', [...asInit, ...program, JSON.stringify({ hostCid, memoryMiB: 512 })], { stdio: 'inherit' })
}

const connect = () =>
  until(() => {
    const [fd, address] = [vsockSocket(), vsockAddress(LOCAL_CID, AGENT_VSOCK_PORT)]
    return libc.connect(fd, address, address.byteLength) === 0 ? fd : closeSync(fd)
  })

/** What a bridge and an edge together do with one transport. */
class Connection {
  greeting = ''
  isClosed = false
  readonly #streams = new ChannelTable<Stream>()
  readonly #unsent: Buffer[] = []
  readonly #nonce = randomBytes(16)
  #scanner: SyncScanner | undefined = new SyncScanner(this.#nonce)
  readonly #parser = new FrameParser((frame) => this.#streams.get(channelOf(frame))?.receive(frame))
  readonly #pump = setInterval(() => this.#transfer(), 1)

  constructor(private readonly fd: number) {
    setNonBlocking(fd)
    this.send(syncRequest(this.#nonce))
  }

  send(frame: Frame): void {
    this.#unsent.push(Buffer.from(frame))
  }

  open(operation: OperationName, args: object, name?: object, stream = new Stream()): Stream {
    const [channel, payload] = [this.#streams.add(stream), JSON.stringify({ name, args })]
    this.send(
      encodeFrame(FrameType.open, channel, { tag: operations[operation].code, offset: stream.consumed, payload }),
    )
    stream.detach()
    stream.attach(this, channel)
    return stream
  }

  close(): void {
    if (this.isClosed) return
    this.isClosed = true
    clearInterval(this.#pump)
    closeSync(this.fd)
  }

  #transfer(): void {
    const written = this.#unsent[0] ? writeSome(this.fd, this.#unsent[0]) : 0
    if (written > 0) this.#unsent[0] = this.#unsent[0].subarray(written)
    if (this.#unsent[0]?.length === 0) this.#unsent.shift()
    const buffer = Buffer.allocUnsafe(256 * 1024)
    const length = readSome(this.fd, buffer)
    if (length === 0) this.close()
    if (length === 0 || length === WOULD_BLOCK) return
    let bytes: Buffer | undefined = buffer.subarray(0, length)
    this.greeting ||= bytes.toString('latin1', 0, AGENT_GREETING.length)
    if (this.#scanner) bytes = this.#scanner.push(bytes)?.rest
    if (!bytes) return
    this.#scanner = undefined
    this.#parser.push(bytes)
  }
}

let agent = startAgent(2)
let link: Connection
afterAll(() => {
  link?.close()
  agent.kill('SIGKILL')
})

const assume = (now = Date.now()) =>
  readToEnd(
    link.open('assume', { history: 'h', env: {}, keepStreams: true, caCertificate: '', now, seed: 'ab'.repeat(32) }),
  )
const shell = (script: string) => ({
  user: 'root',
  stdin: false,
  command: { cmd: 'sh', args: ['-c', script], envs: {} },
})

test('the agent hangs up, unheard, on any address but its host', async () => {
  const stranger = new Connection(await connect())
  await until(() => stranger.isClosed)
  expect(stranger.greeting).toBe('')
  agent.kill('SIGKILL')
  await until(() => !readFileSync('/sys/fs/cgroup/berth/cgroup.procs', 'utf8'))
})

test('it greets its host, and takes and gives back a file byte for byte', async () => {
  agent = startAgent(LOCAL_CID)
  link = new Connection(await connect())
  await assume()
  expect(link.greeting).toBe(AGENT_GREETING)
  const [bytes, received] = [seededBytes(1, 3 * MiB), [] as Buffer[]]
  await run(['mkdir', '-p', '/.berth/uploads'])
  const upload = link.open('writeFiles', { user: 'root', metadata: {} })
  upload.send({ path: '/root/file' })
  upload.write(Kind.bytes, bytes)
  upload.end()
  await readToEnd(upload, () => {})
  await readToEnd(
    link.open('readFile', { user: 'root', path: '/root/file' }),
    ({ kind, payload }) => kind === Kind.bytes && received.push(payload),
  )
  expect(Buffer.concat(received).equals(bytes)).toBe(true)
})

test('a command runs once, and loses no byte, when new connections displace the old in mid-frame', async () => {
  const args = shell('echo ran >>/root/runs; seq 400000; exit 7')
  const name = (attempt: number) => ({ edge: { name: 'edge', boot: 1 }, number: 1, floor: 1, history: 'h', attempt })
  const stream = link.open('startProcess', args, name(1))
  let [output, attempt] = ['', 1]
  const exit = await readToEnd(stream, async ({ kind, payload }) => {
    if (kind === Kind.bytes) output += payload
    if (output.length < attempt * 600_000) return
    const old = link
    old.send(encodeFrame(FrameType.ack, 1).subarray(0, 9))
    link = new Connection(await connect())
    await until(() => old.isClosed)
    link.open('startProcess', args, name(++attempt), stream)
  })
  expect([exit, attempt, readFileSync('/root/runs', 'utf8')]).toEqual([{ code: 7 }, 5, 'ran\n'])
  expect(output === Array.from({ length: 400_000 }, (_, index) => `${index + 1}\n`).join('')).toBe(true)
})

test('held processes do nothing more until the clock has been set', async () => {
  await readToEnd(
    link.open('startProcess', shell('while :; do date +%Y >>/root/years; done >/dev/null 2>&1 &')),
    () => {},
  )
  await readToEnd(link.open('hold', {}))
  await until(() => readFileSync('/sys/fs/cgroup/berth/work/cgroup.events', 'utf8').includes('frozen 1'))
  const before = readFileSync('/root/years', 'utf8')
  await Bun.sleep(1000)
  const now = Date.now()
  await assume(Date.UTC(2099, 5))
  await Bun.sleep(1000)
  await assume(now)
  // One `date` may have read the clock just before it was frozen.
  expect(readFileSync('/root/years', 'utf8').slice(before.length)).toMatch(/^(\d+\n)?2099\n/)
})
