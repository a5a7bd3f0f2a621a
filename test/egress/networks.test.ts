import { expect, test } from 'bun:test'
import { randomUUID } from 'node:crypto'
import * as machine from '../../src/control/lifecycle/machine.ts'
import { Networks } from '../../src/control/networks.ts'
import { generateSecrets, Signer } from '../../src/control/signer.ts'
import { openDatabase } from '../../src/control/store/database.ts'
import { insertSandbox, type Sandbox } from '../../src/control/store/sandboxes.ts'
import { Vault } from '../../src/control/vault.ts'
import { type SandboxId, WorkerId } from '../../src/identity/execution.ts'
import { systemClock as clock } from '../../src/linux/clock.ts'

const db = await openDatabase(':memory:')
const signer = new Signer(generateSecrets())
const vault = new Vault(db, signer, clock, randomUUID)
const authority = { cert: '', certify: async (host: string) => ({ cert: `for ${host}`, key: randomUUID() }) }
const networks = new Networks(db, signer, vault, authority, clock)
const worker = WorkerId.parse('w1')
const running = machine.activated(machine.created({ worker, boot: 1, substrate: 'direct' }, 'history', undefined))

for (const tenant of ['ours', 'theirs']) {
  await db.insertInto('tenants').values({ id: tenant, created_at: 0 }).execute()
  await vault.create(tenant, 'key', `${tenant} $& value`, {})
}

async function sandboxOf(tenant: string, state = running): Promise<Sandbox> {
  const rules = { 'a.test': { Key: `\${e2b.secrets.key}` }, '*.wild.test': { Key: 'wild' } }
  const sandbox: Sandbox = {
    ...{ id: randomUUID() as SandboxId, tenant, template: 'base', state, epoch: 0, owner: '', startedAt: 0, endsAt: 0 },
    spec: {
      ...{ image: '', resources: { cpus: 1, memoryMiB: 1, diskMiB: 1 }, env: {}, metadata: {} },
      ...{ onTimeout: 'kill', autoResume: false },
      sealedEgress: await networks.seal(tenant, { allow: [], deny: [], rules }),
    },
  }
  await insertSandbox(db, sandbox, undefined)
  return sandbox
}

const ask = ({ id }: Sandbox, host: string, { from = worker, generation = 1 } = {}) =>
  networks.injection(from, { sandbox: id, generation }, host)

test("each sandbox gets its own tenant's secret, and a key of its own", async () => {
  const [ours, theirs] = [await ask(await sandboxOf('ours'), 'a.test'), await ask(await sandboxOf('theirs'), 'a.test')]
  expect([ours.headers, theirs.headers]).toEqual([{ Key: 'ours $& value' }, { Key: 'theirs $& value' }])
  expect(ours.key).not.toBe(theirs.key)
})

test.each(['b.test', 'x.a.test', 'wild.test', '*.wild.test', 'b.test\0.wild.test', 'constructor', ''])(
  'a gateway gets no certificate for %j, which is not a host of its rules',
  async (host) => {
    const sandbox = await sandboxOf('ours')
    expect((await ask(sandbox, 'x.wild.test')).cert).toBe('for x.wild.test')
    await expect(ask(sandbox, host)).rejects.toThrow('no rule')
  },
)

test('only the worker that runs that very generation gets credentials', async () => {
  const sandbox = await sandboxOf('ours')
  await expect(ask(sandbox, 'a.test', { from: WorkerId.parse('w2') })).rejects.toThrow('no rule')
  await expect(ask(sandbox, 'a.test', { generation: 2 })).rejects.toThrow('no rule')
  const paused = await sandboxOf('ours', { ...running, phase: { name: 'paused', wake: false, remainingMs: 1 } })
  await expect(ask(paused, 'a.test')).rejects.toThrow('no rule')
})

test('an activation names the hosts, and holds no header', async () => {
  const network = networks.forActivation(await sandboxOf('ours'))
  expect(network).toEqual({ egress: { allow: [], deny: [], inject: ['a.test', '*.wild.test'] }, caCertificate: '' })
})
