import { expect, spyOn, test } from 'bun:test'
import { BerthError } from '../../src/common/errors.ts'
import { HOUR, MINUTE } from '../../src/common/limits.ts'
import { FIRST_KEY } from '../../src/control/api-keys.ts'
import { createControlPlane } from '../../src/control/control-plane.ts'
import { randomId } from '../../src/control/ids.ts'
import { Keyring } from '../../src/control/keyring.ts'
import { openDatabase } from '../../src/control/store/database.ts'
import { findSandbox } from '../../src/control/store/sandboxes.ts'
import { systemClock as clock } from '../../src/linux/clock.ts'
import type { Link } from '../../src/wire/link.ts'
import { type Dispatch, Rpc } from '../../src/wire/rpc.ts'
import { leave } from '../../src/worker/leaving.ts'
import { until } from '../support/until.ts'

// The real control plane, with workers that run nothing, so that one step can be put at an exact point of another.

const { tenant } = FIRST_KEY
const image = '0'.repeat(64)
const resources = { cpus: 1, memoryMiB: 1, diskMiB: 1 }
const spec = { image, resources, env: { SECRET: 'value' }, metadata: {}, onTimeout: 'kill', autoResume: false }

/** A link whose far end answers calls by `dispatch`, and makes them by `call`. */
function linkTo(dispatch?: Dispatch) {
  const rpc = new Rpc({ send: (frame) => queueMicrotask(() => link.onFrame(frame)) }, dispatch)
  const link = { send: (frame) => void rpc.receive(frame) } as Link
  return { link, call: rpc.call }
}

async function start() {
  const db = await openDatabase(':memory:')
  const keyring = await Keyring.open(db, 'master key', clock)
  const answers: Record<string, (request: { snapshot: string }) => unknown> = {
    launch: () => ({ runtime: 'gvisor', cpuFeatures: [] }),
    checkpoint: ({ snapshot }) => ({ id: snapshot, digest: image, memory: true }),
  }
  const control = createControlPlane({
    ...{ db, keyring, clock, signer: keyring.signer, edge: { name: 'edge', boot: 1 }, newId: randomId },
    ...{ leaseMs: HOUR, baseResources: resources, guestAuthority: { cert: '' }, log: { warn() {} } },
    dialWorker: async () => linkTo((method, request) => answers[method]?.(request) ?? {}).link,
  })
  await control.apiKeys.add('hash', FIRST_KEY)
  const callAs = (worker: string) => {
    const { link, call } = linkTo()
    control.serveWorker(link, { worker })
    return call
  }
  const renew = (worker: string, { boot = 1, own = 1, well = [] } = {}) =>
    callAs(worker)('renew', {
      ...{ placement: { worker, boot, substrate: 'direct' }, address: worker, slots: 9, notices: [], well },
      ...{ offer: { runtimes: ['gvisor'], cpuFeatures: [] }, keyVersions: { oldest: own, own } },
      ...{ premises: { home: worker, store: '', baseImage: image }, machine: { addresses: [], clusterDigest: '' } },
    })
  for (const worker of ['w1', 'w2']) await renew(worker)
  const create = () => control.lifecycle.create({ tenant, template: 'base', spec, lifeMs: HOUR })
  return { ...control, keyring, answers, callAs, renew, create }
}

/** Runs `step` once, between the next call of that method and its return. */
function after(target: object, method: string, step: () => Promise<unknown>): void {
  const real = target[method]
  target[method] = async (...args: unknown[]) => {
    target[method] = real
    const result = await real.apply(target, args)
    await step()
    return result
  }
}

test("a change of network options that loses to a kill does not write the sandbox's secrets back", async () => {
  const { db, lifecycle, fleet, create } = await start()
  const { id } = await create()
  after(fleet, 'get', () => lifecycle.kill(id))
  await expect(lifecycle.setEgress(id, 'sealed')).rejects.toMatchObject({ code: 'not_found' })
  expect((await findSandbox(db, id)).spec).toEqual({ ...spec, env: {} })
})

test('a snapshot whose hold was released fails, and leaves its name with the last one', async () => {
  const { db, lifecycle, snapshots, templates, create } = await start()
  const { id } = await create()
  const take = () => snapshots.create(tenant, id, { name: 'named', memory: true })
  const last = await take()
  after(lifecycle, 'withTurn', () => db.deleteFrom('templates').where('kind', '=', 'hold').execute())
  await expect(take()).rejects.toMatchObject({ code: 'unavailable' })
  expect((await templates.get(tenant, 'named')).id).toBe(last.id)
})

test('a resume that chose a worker just before its drain starts on another', async () => {
  const { lifecycle, fleet, caretaker, create } = await start()
  const { id, state } = await create()
  await lifecycle.pause(id, { memory: true })
  after(fleet, 'choose', () => caretaker.evacuate(state.placement.worker))
  expect((await lifecycle.connect(id, HOUR)).state.placement.worker).not.toBe(state.placement.worker)
})

test('a drain does not depend on a save that is stuck on another worker', async () => {
  const { db, ledger, caretaker, create } = await start()
  const stuck = await create()
  expect(stuck.state.placement.worker).toBe('w1')
  await ledger.commit(stuck, { ...stuck.state, phase: { name: 'saving', snapshot: 'stuck', memory: true } })
  await db.updateTable('workers').set({ lease_ends: 0 }).where('id', '=', 'w1').execute()
  await expect(caretaker.evacuate('w2')).resolves.toBeUndefined()
  await expect(caretaker.evacuate('w1')).rejects.toThrow('unreachable')
})

test('a worker that stops after a namesake has replaced it does not drain the namesake', async () => {
  const { fleet, callAs, renew } = await start()
  await renew('w1', { boot: 2 })
  await expect(callAs('w1')('leave', { boot: 1 })).rejects.toMatchObject({ code: 'wrong_state' })
  expect((await fleet.get('w1')).draining).toBe(false)
  await callAs('w1')('leave', { boot: 2 })
  expect((await fleet.get('w1')).draining).toBe(true)
})

test("a guest that is on a later activation than a restored database's gets a still later one", async () => {
  const { ledger, answers, renew, create } = await start()
  const { id, state } = await create()
  answers.inspect = () => ({ state: 'well', activation: 5 })
  await renew(state.placement.worker, { well: [{ sandbox: id, generation: 1, activation: 5 }] })
  await until(async () => (await ledger.load(id)).state.activation === 6)
})

test("a restored database's keys pass those of every worker, and no worker's claim can spoil them", async () => {
  const { keyring, renew } = await start()
  await renew('w1', { own: 3 })
  expect((await renew('w2', { own: 4 })).keys.version).toBeGreaterThan(4)
  await renew('w1', { own: Number.MAX_SAFE_INTEGER })
  await keyring.rotate()
  expect((await keyring.status()).stage).toBe('publishing')
})

test('a worker that is leaving outlasts replicas that die, for as long as its sandboxes keep going', async () => {
  const leaveWith = (progress: number) => {
    let now = 0
    const manager = { occupied: 5 }
    const dies = async () => {
      now += MINUTE
      manager.occupied -= progress
      throw new BerthError('no_answer', 'the replica died')
    }
    const lease = { control: async () => ({ leave: dies }) }
    return leave({
      boot: 1,
      patience: MINUTE / 2,
      manager,
      lease,
      clock: { uptime: () => now, after: (_, run) => queueMicrotask(run) },
    })
  }
  await expect(leaveWith(1)).resolves.toBeUndefined()
  await expect(leaveWith(0)).rejects.toThrow('the replica died')
})

test('events that meet an outage reach the timeline after it', async () => {
  const { db, timeline, create } = await start()
  const { id } = await create()
  timeline.note(id, 'egress', { target: 'a.test' })
  const outage = spyOn(db, 'transaction').mockImplementationOnce(() => {
    timeline.note(id, 'egress', { target: 'a.test' })
    throw new BerthError('unavailable', 'the database is down')
  })
  await expect(timeline.flush()).rejects.toThrow('is down')
  outage.mockRestore()
  expect((await timeline.read(id)).filter(({ kind }) => kind === 'egress')).toMatchObject([{ count: 2 }])
})

test("a slow start does not come out of a sandbox's life", async () => {
  const { answers, create } = await start()
  const [{ launch }, started] = [answers, Date.now()]
  using now = spyOn(clock, 'now')
  answers.launch = (request) => {
    now.mockReturnValue(started + MINUTE)
    return launch(request)
  }
  expect((await create()).endsAt).toBe(started + MINUTE + HOUR)
})
