import type { SandboxId } from '../../src/identity/execution.ts'
import type { Cluster } from './cluster.ts'
import type { Machine } from './machine.ts'
import { leaseEndOf } from './oracle/executions.ts'
import type { Owner } from './owner.ts'
import { EPOCH } from './world.ts'

type Length = { isLong?: boolean }

export type Fault = keyof ReturnType<typeof faultsOf>

/** What can go wrong. Each is aimed near a sandbox, and resolves once it has passed. */
export function faultsOf(cluster: Cluster, owner: Owner) {
  const { world, network, conditions, oracle } = cluster
  const { random } = world
  const { leaseMs } = conditions
  const residentsOf = (id: SandboxId) =>
    cluster.machines.flatMap(({ residents }) => [...residents.values()]).filter(({ launch }) => launch.sandbox === id)
  const near = (id: SandboxId) => random.pick(residentsOf(id))?.machine ?? random.pick(cluster.machines)
  const connectionsOf = (machine: Machine) => network.connections.filter((found) => found.machine === machine)

  /** Lasts a moment, or about a lease or two. An impatient owner may try to recover as soon as the lease lapses. */
  const outage = async (what: string, id: SandboxId, { isLong }: Length, begin: (ms: number) => void) => {
    const ms = !isLong && random.chance(0.6) ? random.span(10, leaseMs) : leaseMs * random.span(0.8, 2)
    world.note(`! ${what} for ${Math.round(ms)} ms`)
    begin(ms)
    if (ms > 0.8 * leaseMs && random.chance(0.7)) {
      const untilLapse = leaseEndOf(near(id).id) - EPOCH - world.now
      world.after(untilLapse + random.between(0, leaseMs / 4), () => void owner.recover(id))
    }
    await world.sleep(ms)
  }

  return {
    async cutLink(id: SandboxId) {
      const connection = random.pick(connectionsOf(near(id)))
      world.note(`! a link of ${connection?.machine.id} is cut`)
      connection?.wire.cut()
    },
    async stallLinks(id: SandboxId, { isLong }: Length = {}) {
      const machine = near(id)
      const ms = random.between(isLong ? leaseMs / 2 : 0, leaseMs)
      world.note(`! links of ${machine.id} stall for ${Math.round(ms)} ms`)
      for (const connection of connectionsOf(machine)) if (random.chance(0.7)) network.stall(connection, ms)
      await world.sleep(ms)
    },
    partition(id: SandboxId, length: Length = {}) {
      const machine = near(id)
      const directions = random.pick([['outward'], ['inward'], ['outward', 'inward']] as const)
      return outage(`${machine.id} is partitioned ${directions.join(' and ')}`, id, length, (ms) => {
        for (const direction of directions) {
          machine.partitioned[direction] = Math.max(machine.partitioned[direction], world.now + ms)
          for (const found of connectionsOf(machine)) if (found.direction === direction) network.stall(found, ms)
        }
      })
    },
    async stopWorker(id: SandboxId, length: Length = {}) {
      const machine = near(id)
      const { worker } = machine
      await outage(`${machine.id} is stopped`, id, length, (ms) => {
        worker.stop()
        for (const connection of connectionsOf(machine)) network.silence(connection, ms)
      })
      worker.continue()
    },
    async restartWorker(id: SandboxId, length: Length = {}) {
      const machine = near(id)
      if (!machine.worker.isAlive) return
      await outage(`${machine.id} is down`, id, length, () => machine.worker.kill())
      machine.start()
    },
    async restartController(id: SandboxId, length: Length = {}) {
      const controller = random.pick(cluster.controllers)
      if (!controller.process.isAlive) return
      await outage(`${controller.edge.name} is down`, id, length, () => controller.process.kill())
      cluster.startController(cluster.controllers.indexOf(controller))
    },
    async stopController(id: SandboxId) {
      const { process } = random.pick(cluster.controllers)
      await outage(`${process.name} is stopped`, id, {}, () => process.stop())
      process.continue()
    },
    async killBridge(id: SandboxId) {
      const resident = random.pick(residentsOf(id))
      world.note(`! the bridge of ${resident?.name} is killed`)
      resident?.bridge.kill()
    },
    async crashGuest(id: SandboxId) {
      const resident = random.pick(residentsOf(id))
      world.note(`! ${resident?.name} crashes`)
      oracle.states.crashed.add(id)
      resident?.runtime.kill()
      await world.sleep(random.span(10, 1000))
      await owner.recover(id)
    },
  }
}
