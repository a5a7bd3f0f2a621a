import { Relay } from '../../src/bridge/relay.ts'
import { sleep } from '../../src/common/clock.ts'
import { BerthError } from '../../src/common/errors.ts'
import type { BridgeCalls } from '../../src/wire/bridge-calls.ts'
import type { Launch } from '../../src/wire/cluster-calls.ts'
import { encodeFrame, FrameType, offsetOf, typeOf } from '../../src/wire/frame.ts'
import { Rpc } from '../../src/wire/rpc.ts'
import { readToEnd } from '../../src/wire/stream.ts'
import type { Guest, SaveRequest } from '../../src/worker/host.ts'
import type { Machine } from './machine.ts'
import type { Memory } from './memory.ts'
import { type End, Wire } from './wire.ts'
import { Process } from './world.ts'

const LOCAL_LATENCY = 2
const DIGEST = '0'.repeat(64)

/** One generation's two processes: a model guest, and a bridge around the real relay. They outlive their worker. */
export class Resident {
  readonly name: string
  readonly runtime: Process
  bridge!: Process
  /** Whether the bridge was last told to open, and not to fence. */
  isOpen = false
  /** Set from a fenced snapshot until the next activation. What the guest does meanwhile is to be thrown away. */
  isSavedForGood = false
  #relay!: Relay
  #transport!: End
  #agent: End | undefined
  #manager: End | undefined
  #syncs = 0
  #synced: (() => void) | undefined

  constructor(
    readonly machine: Machine,
    readonly launch: Launch,
    readonly memory: Memory,
    private readonly disk: string[] | undefined,
    readonly isVirtualMachine: boolean,
  ) {
    const { world, drift, oracle } = machine
    this.name = `${launch.sandbox}.${launch.generation} on ${machine.id}`
    this.runtime = new Process(world, this.name, drift)
    this.#startBridge()
    if (isVirtualMachine) this.bridge.kill()
    memory.run({
      send: (frame) => this.#agent?.send(frame),
      setTimer: (timer, ms) => this.runtime.after(ms, () => memory.take(timer)),
      effect: (token, disk) => oracle.data.effect(this, token, disk),
      record: (token, expected, received) => oracle.data.record(token, expected, received),
      assumed: (previous) => {
        this.isSavedForGood = false
        if (previous && previous !== memory.history) void oracle.data.changedHistory(this, previous)
      },
    })
  }

  /** Whether it could have input, output or egress at this instant. */
  get isServing(): boolean {
    return this.isOpen && this.bridge.isAlive && this.runtime.isAlive && !this.runtime.isStopped
  }

  kill(): void {
    this.runtime.kill()
    this.bridge.kill()
  }

  /** One worker process's handle on it. */
  guestOf(worker: Process): Guest {
    return {
      network: { open: async () => {}, resolve: async () => [], trustedRoots: [] },
      needs: { runtime: 'model', cpuFeatures: [] },
      isVirtualMachine: this.isVirtualMachine,
      connect: async () => {
        await sleep(worker, worker.world.random.span(0.1, 5))
        if (!this.bridge.isAlive && this.isVirtualMachine) await this.#redial(worker)
        if (!this.bridge.isAlive) throw new BerthError('unavailable', 'the bridge is gone')
        return this.#accept(worker)
      },
      verify() {},
      sendDisk: async (stream) => this.disk && stream.send(this.disk),
      save: (request) => this.#save(worker, request),
      freeze: () => this.#setFrozen(true),
      killBridge: () => this.bridge.kill(),
      death: () => (this.runtime.isAlive ? undefined : 'its runtime process has exited'),
      supervise() {},
      samples: () => [],
      kill: () => this.kill(),
    }
  }

  /** With a transport of its own, which displaces the agent's last. */
  #startBridge(): void {
    const { machine, memory } = this
    const bridge = new Process(machine.world, `the bridge of ${this.name}`, machine.drift)
    const { near: transport, far: agent } = new Wire(bridge, this.runtime, LOCAL_LATENCY)
    this.#agent?.close(new Error('a new connection came'))
    this.bridge = bridge
    this.isOpen = false
    this.#transport = transport
    this.#agent = agent
    this.#manager = this.#synced = undefined
    this.#syncs = 0
    this.#relay = new Relay(transport, bridge, (frozen) => this.#setFrozen(frozen))
    transport.onClose = () => bridge.kill()
    transport.onFrame = (frame) => {
      if (typeOf(frame) === FrameType.sync && offsetOf(frame) === this.#syncs) this.#synced?.()
      else if (this.#syncs > 0 && !this.#synced) this.#relay.fromGuest(frame)
    }
    agent.onClose = () => memory.take('reset')
    agent.onFrame = (frame) => {
      if (typeOf(frame) !== FrameType.sync) return memory.take(frame)
      memory.take('reset')
      agent.send(frame)
    }
  }

  async #redial(worker: Process): Promise<void> {
    const { world, conditions } = this.machine
    this.#setFrozen(false)
    await sleep(worker, world.random.span(2, conditions.slowestStep))
    if (!this.runtime.isAlive || world.random.chance(conditions.failingLaunches)) {
      throw new BerthError('unavailable', 'the agent did not answer')
    }
    world.note(`${this.name} gets a new transport`)
    this.#startBridge()
  }

  #setFrozen(frozen: boolean): void {
    if (frozen === this.runtime.isStopped) return
    this.machine.world.note(`${this.name} ${frozen ? 'freezes' : 'thaws'}`)
    if (frozen) this.runtime.stop()
    else this.runtime.continue()
    this.machine.oracle.executions.mayServe(this)
  }

  #accept(worker: Process): End {
    const { executions } = this.machine.oracle
    const { near, far: link } = new Wire(worker, this.bridge, LOCAL_LATENCY)
    const relay = this.#relay
    const fence = () => {
      this.isOpen = false
      relay.fence()
    }
    const calls: BridgeCalls = {
      identify: async () => this.launch,
      release: async () => {
        fence()
        await new Promise<void>((resolve) => {
          this.#synced = resolve
          this.#transport.send(encodeFrame(FrameType.sync, 0, { offset: ++this.#syncs }))
        })
        this.#synced = undefined
        if (this.#manager === link) relay.connect(link)
      },
      open: async () => {
        relay.open()
        this.isOpen = true
        executions.mayServe(this)
      },
      fence: async () => fence(),
      keepAwake: async () => {},
      resetOutbound: async () => {},
      lease: async ({ until }) => relay.lease(until),
    }
    this.#manager?.close(new Error('another manager connected'))
    this.#manager = link
    const rpc = new Rpc(link, (method, request) => calls[method as keyof BridgeCalls](request as never))
    link.onFrame = (frame) => rpc.receive(frame) || relay.fromManager(frame)
    link.onClose = () => relay.connect(undefined)
    near.tap = executions.watchManager(this)
    return near
  }

  /** A virtual machine's snapshot resets its transport, and it stays paused until it is dialled again. */
  #pause(): void {
    const { world } = this.machine
    world.check(!this.bridge.isAlive, 'a snapshot cuts no open transport', this.name)
    this.#setFrozen(true)
  }

  async #save(worker: Process, { snapshot, exportDisk }: SaveRequest): Promise<string> {
    const { store, world, conditions } = this.machine
    const work = async () => {
      await sleep(worker, world.random.span(2, conditions.slowestStep))
      if (!this.runtime.isAlive) throw new BerthError('unavailable', 'the guest is gone')
    }
    if (store.get(snapshot)) return DIGEST
    await work()
    const content = exportDisk ? ((await readToEnd(exportDisk())) as string[]) : this.memory.capture()
    this.isSavedForGood = !this.isOpen
    if (this.isVirtualMachine && !exportDisk) this.#pause()
    store.set(snapshot, undefined)
    await work()
    if (world.random.chance(conditions.failingSaves)) throw new BerthError('disk_full', 'the store is full')
    store.set(snapshot, content)
    return DIGEST
  }
}
