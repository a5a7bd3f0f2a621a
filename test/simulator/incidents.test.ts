import { expect, test } from 'bun:test'
import { MINUTE, SECOND } from '../../src/common/limits.ts'
import type { Conditions } from './cluster.ts'
import { currentStates } from './oracle/states.ts'
import { type Owner, TENANT } from './owner.ts'
import { Story } from './story.ts'
import { World } from './world.ts'

// Particular sequences of events, in which the rules of every run allow more than one ending.

type Script = (story: Story, caller: Owner['callers'][number]) => Promise<void>

const scripted = (conditions: Partial<Conditions>, script: Script) => async () => {
  for (let seed = 0; seed < 10; seed++) {
    const world = new World(seed)
    await world.run(async () => {
      const story = new Story(world, conditions)
      await story.begin(1)
      await script(story, world.random.pick(story.owner.callers))
      await story.end()
    }, 5 * MINUTE)
    expect(world.violation).toBeUndefined()
  }
}

test(
  'a sandbox that dies before it was ever paused can go back to a snapshot that its owner took',
  scripted({}, async (story, caller) => {
    const { cluster, clients } = story
    const { snapshots, lifecycle } = cluster.first.control
    await clients.write(caller)
    const { snapshot } = await snapshots.create(TENANT, caller.sandbox, { memory: true })
    await clients.write(caller)
    cluster.oracle.states.crashed.add(caller.sandbox)
    for (const { residents } of cluster.machines) for (const resident of residents.values()) resident.kill()
    await story.until('it is lost', () => currentStates().get(caller.sandbox)?.phase.name === 'lost')

    cluster.oracle.states.recovered.add(caller.sandbox)
    await lifecycle.recover(caller.sandbox, snapshot)
    expect((await clients.read(caller))?.disk).toEqual(['t1'])
  }),
)

test(
  'requests that wake one sandbox through two controllers at once are all served',
  scripted({ controllers: 2, leaseMs: 30 * SECOND }, async (story, caller) => {
    const { cluster, clients } = story
    // The other controller may take the pause over.
    await cluster.first.control.lifecycle.evacuate(caller.sandbox, undefined).catch(() => {})
    await story.until('it is paused', () => currentStates().get(caller.sandbox)?.phase.name === 'paused')
    clients.excuse = 'nothing'
    await Promise.all(Array.from({ length: 6 }, () => clients.write(caller)))
    expect((await clients.read(caller))?.disk).toHaveLength(6)
  }),
)

const soleResident = ({ cluster }: Story) => cluster.machines.flatMap(({ residents }) => [...residents.values()])[0]

test(
  'a virtual machine that keeps dropping its transport gets a new one every two seconds, and loses nothing',
  scripted({ virtualMachines: true }, async (story, caller) => {
    await story.clients.write(caller)
    for (const end = story.world.now + 10 * SECOND; story.world.now < end; await story.world.sleep(50)) {
      if (soleResident(story).isOpen) soleResident(story).bridge.kill()
    }
    expect((await story.clients.read(caller))?.disk).toEqual(['t1'])
    const { generation, activation } = currentStates().get(caller.sandbox)
    expect(generation).toBe(1)
    expect(activation).toBeWithin(4, 12)
  }),
)

test(
  "a virtual machine's memory kills are still watched for after its lease has lapsed",
  scripted({ virtualMachines: true }, async (story) => {
    const { memory, machine } = soleResident(story)
    await story.until('they are watched', () => memory.killWatches === 1)
    machine.worker.stop()
    await story.world.sleep(2 * story.cluster.conditions.leaseMs)
    machine.worker.continue()
    await story.until('they are watched again', () => memory.killWatches > 1)
  }),
)

test(
  'a snapshot that cannot be removed does not keep the sweep from the others',
  scripted({}, async ({ cluster: { store, first } }) => {
    const remove = store.delete.bind(store)
    store.set('astubborn', undefined).set('bwilling', undefined)
    store.delete = (id) => {
      if (id === 'astubborn') throw new Error('the folder is not empty')
      return remove(id)
    }
    await first.control.snapshots.sweep()
    expect([...store.keys()]).toEqual(['astubborn'])
    store.delete = remove
  }),
)
