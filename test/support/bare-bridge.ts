import { closeSync, readFileSync, writeFileSync } from 'node:fs'
import { Socket } from 'node:net'
import type { SocketLink } from '../../src/channels/socket-link.ts'
import { bundle } from '../../src/cli/setup/programs.ts'
import { identify, type ProcessIdentity, processChange } from '../../src/linux/process-identity.ts'
import { socketPair } from '../../src/linux/unix-sockets.ts'
import { type Frame, FrameParser, FrameType, typeOf } from '../../src/wire/frame.ts'
import { Rpc } from '../../src/wire/rpc.ts'
import { syncAnswer } from '../../src/wire/sync.ts'
import { connectToBridge, startBridge } from '../../src/worker/machine/bridge-process.ts'
import { NetworkNamespace } from '../../src/worker/machine/network-namespace.ts'
import { until } from './until.ts'

/** As one file, since a bridge in its jail cannot load the parts that it leaves for later. */
const PROGRAM = await bundle('bridge')

export function identityOf(pid: number | undefined): ProcessIdentity {
  const identity = pid && identify(pid)
  if (!identity) throw new Error(`process ${pid} has ended`)
  return identity
}

/** A real bridge process with no guest: the test holds the far end of its transport, and a file is its freezer. */
export class BareBridge implements AsyncDisposable {
  /** What has reached the far end. */
  bytesReceived = 0
  readonly received: Frame[] = []
  /** What the far end does about a greeting. */
  answerSync = (request: Frame) => void this.agent.write(syncAnswer(request))
  readonly agent: Socket

  private constructor(
    readonly jail: string,
    readonly identity: ProcessIdentity,
    readonly farEnd: number,
  ) {
    const parser = new FrameParser((frame) =>
      typeOf(frame) === FrameType.sync ? this.answerSync(frame) : this.received.push(frame),
    )
    this.agent = new Socket({ fd: farEnd, readable: true, writable: true }).on('error', () => {})
    this.agent.on('data', (bytes: Buffer) => {
      this.bytesReceived += bytes.length
      parser.push(bytes)
    })
  }

  /** The jail must not exist yet. */
  static async start(jail: string, serves = { sandbox: 'bare', generation: 1 }): Promise<BareBridge> {
    const [bridgeEnd, farEnd] = socketPair()
    const freezer = { path: `${jail}.freezer`, freeze: '1', thaw: '0' }
    const program = { bun: process.execPath, script: `${jail}.js` }
    writeFileSync(program.script, PROGRAM)
    using network = await NetworkNamespace.create()
    const pid = await startBridge(program, jail, bridgeEnd, { freezer, entry: [] }, network.path)
    closeSync(bridgeEnd)
    const bridge = new BareBridge(jail, identityOf(pid), farEnd)
    const link = await bridge.connect()
    const rpc = new Rpc(link)
    link.onFrame = (frame) => void rpc.receive(frame)
    await rpc.call('identify', serves)
    link.close(new Error('it has its name'))
    return bridge
  }

  get hasEnded(): boolean {
    return processChange(this.identity) !== undefined
  }

  get isFrozen(): boolean {
    return readFileSync(`${this.jail}.freezer`, 'utf8') === '1'
  }

  /** Connects as its manager, with this process as the runtime. */
  async connect(): Promise<SocketLink> {
    return (await connectToBridge(this.jail, { bridge: this.identity, runtime: identityOf(process.pid) })).link
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.agent.destroy()
    await until(() => this.hasEnded)
  }
}
