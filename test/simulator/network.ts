import { sleep } from '../../src/common/clock.ts'
import { BerthError } from '../../src/common/errors.ts'
import { type Frame, FrameType, typeOf } from '../../src/wire/frame.ts'
import type { Link } from '../../src/wire/link.ts'
import type { Cluster, Controller } from './cluster.ts'
import type { Machine } from './machine.ts'
import { Wire } from './wire.ts'
import { Process } from './world.ts'

interface Connection {
  wire: Wire
  machine: Machine
  direction: keyof Machine['partitioned']
}

const refused = new BerthError('no_answer', 'the peer could not be reached')

/** The connections between the controllers and the workers. */
export class Network {
  #connections: Connection[] = []

  constructor(private readonly cluster: Cluster) {}

  get connections(): Connection[] {
    this.#connections = this.#connections.filter(({ wire }) => !wire.near.isClosed && !wire.far.isClosed)
    return this.#connections
  }

  async dialControl(machine: Machine): Promise<Link> {
    const { worker, world } = machine
    await this.#handshake(worker, machine, 'outward')
    const controller = world.random.pick(this.cluster.controllers)
    if (!controller.process.isAlive || controller.process.isStopped || !controller.isReady) throw refused
    const wire = this.#connect(worker, controller.process, machine, 'outward')
    controller.control.serveWorker(wire.far, { worker: machine.id })
    return wire.near
  }

  async dialWorker({ process, edge }: Pick<Controller, 'process' | 'edge'>, machine: Machine): Promise<Link> {
    await this.#handshake(process, machine, 'inward')
    if (!machine.accept || machine.worker.isStopped) throw refused
    const wire = this.#connect(process, machine.worker, machine, 'inward')
    machine.accept(wire.far, edge)
    wire.near.tap = (frame) => {
      if (typeOf(frame) === FrameType.call) this.#repeatLater(frame, machine)
    }
    return wire.near
  }

  /** Holds back both directions. Nothing is lost, unless an end gives up meanwhile. */
  stall(connection: Connection, ms: number): void {
    const { wire } = connection
    wire.stalledUntil = Math.max(wire.stalledUntil, this.cluster.world.now + ms)
    this.silence(connection, ms)
  }

  /** Stands for the pings on a controller's links, which close one that has been silent for a third of a lease or two. */
  silence({ wire, direction }: Connection, ms: number): void {
    const patience = (this.cluster.conditions.leaseMs / 3) * this.cluster.world.random.between(1, 2)
    if (direction === 'outward' || ms < patience) return
    wire.near.owner.after(patience, () => wire.near.close(new Error('the peer did not answer')))
  }

  async #handshake(dialler: Process, machine: Machine, direction: Connection['direction']): Promise<void> {
    const { world } = machine
    await sleep(dialler, world.random.span(0.5, 10))
    if (world.now >= machine.partitioned[direction]) return
    await sleep(dialler, world.random.span(10, 1000))
    throw refused
  }

  #connect(dialler: Process, listener: Process, machine: Machine, direction: Connection['direction']): Wire {
    const { latency, leaseLatency } = this.cluster.conditions
    const wire = new Wire(dialler, listener, direction === 'inward' ? latency : leaseLatency)
    this.#connections.push({ wire, machine, direction })
    return wire
  }

  /** A call may be repeated, and the first copy may come last, as when it lay in a connection that was given up. */
  #repeatLater(call: Frame, machine: Machine): void {
    const { world, conditions } = this.cluster
    if (!world.random.chance(conditions.repeatedCalls)) return
    const copy = Buffer.from(call)
    world.after(world.random.span(5, 3000), () => {
      if (!machine.accept) return
      const { near, far } = new Wire(new Process(world, 'an old connection'), machine.worker, conditions.latency)
      machine.accept(far, { name: 'old', boot: 1 })
      near.onFrame = () => near.close(refused)
      near.send(copy)
    })
  }
}
