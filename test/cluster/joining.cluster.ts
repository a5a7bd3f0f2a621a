import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join as joinPath } from 'node:path'
import * as tls from 'node:tls'
import { ClusterNetwork } from '../../src/channels/cluster-network.ts'
import { join } from '../../src/channels/join.ts'
import { certifyHost, generateAuthority } from '../../src/control/certificates.ts'
import { trustKeyOf } from '../../src/wire/join-calls.ts'
import { Rpc } from '../../src/wire/rpc.ts'
import { expectMistake } from '../support/cli.ts'
import { workersOf } from '../support/machine-state.ts'
import { until } from '../support/until.ts'
import { DirectCluster } from './support/direct.ts'

const cluster = await DirectCluster.start('--certificate-seconds', '6', '--lease-seconds', '6')
const server = cluster.via(1)
const elsewhere = mkdtempSync(joinPath(tmpdir(), 'berth-elsewhere-'))
afterAll(() => cluster.close().finally(() => rmSync(elsewhere, { recursive: true })))

const [CONTROL, token] = ['tls://127.0.0.1:7101', cluster.env.BERTH_JOIN_TOKEN]
const trustKey = trustKeyOf(token)
const names = async () => (await workersOf(server)).map(({ id }) => id)

test('a wrong join token, master key or store is named', async () => {
  await expectMistake(
    cluster.launchWorker(3, { env: { BERTH_JOIN_TOKEN: 'x'.repeat(32) } }),
    'the join token is not that of the control plane',
  )
  await expectMistake(
    cluster.launchReplica(3, { env: { BERTH_MASTER_KEY: 'x'.repeat(32) } }),
    'the master key is not the one',
  )
  await expectMistake(
    cluster.launchWorker(3, { dataDir: elsewhere }),
    "this worker's store is not the one that the cluster uses",
  )
  expect(await names()).toEqual(['w1', 'w2'])
})

test('the trust key, which every pod has, does not let its holder join', async () => {
  await expect(join(CONTROL, 'w9', { trustKey, credential: { kind: 'join', token: trustKey } })).rejects.toThrow(
    'the join token is wrong',
  )
  await expect(join(CONTROL, 'w9', { trustKey, credential: { kind: 'pod', token } })).rejects.toThrow(
    'pods cannot join',
  )
})

test('a relay between a worker and the real control plane is found out before it sees the token', async () => {
  let heard = ''
  const relay = tls.createServer(await certifyHost(await generateAuthority(), 'control.berth'), (worker) => {
    const control = tls.connect({ host: '127.0.0.1', port: 7101, rejectUnauthorized: false })
    for (const socket of [worker, control]) socket.on('error', () => {})
    worker
      .on('data', (bytes) => (heard += bytes))
      .pipe(control)
      .pipe(worker)
  })
  await once(relay.listen(7199, '127.0.0.1'), 'listening')
  await expect(join('tls://127.0.0.1:7199', 'w9', { trustKey, credential: { kind: 'join', token } })).rejects.toThrow(
    'is not that of the control plane',
  )
  relay.close()
  expect([heard.includes('"prove"'), heard.includes(token)]).toEqual([true, false])
})

test("a worker's certificate lets it renew under its own name and substrate alone, and not once it has expired", async () => {
  const credentials = await join(CONTROL, 'w9', { trustKey, credential: { kind: 'join', token } })
  const network = new ClusterNetwork({ role: 'worker', worker: 'w9' }, undefined, credentials)
  const link = await network.dial(CONTROL, { role: 'control' })
  const rpc = new Rpc(link)
  link.onFrame = (frame) => void rpc.receive(frame)
  const rest = {
    ...{ address: '', slots: 1, well: [], notices: [], offer: { runtimes: ['gvisor'], cpuFeatures: [] } },
    ...{ premises: { home: '', store: '', baseImage: '0'.repeat(64) }, keyVersions: { oldest: 0, own: 0 } },
    machine: { addresses: [], clusterDigest: '' },
  }
  for (const claim of [{ worker: 'w1' }, { substrate: 'kubernetes', podUid: 'uid' }, { substrate: 'kubernetes' }]) {
    const placement = { worker: 'w9', boot: Date.now(), substrate: 'direct', ...claim }
    await expect(rpc.call('renew', { ...rest, placement })).rejects.toMatchObject({ code: 'permission_denied' })
  }
  link.close(new Error('done'))
  await until(() => network.dial(CONTROL, { role: 'control' }).then((link) => link.close(new Error('done')), Boolean))
})

test('certificates renew themselves: once the first have expired, a new replica and the workers still reach each other', async () => {
  await Promise.all(['c1', 'c2'].map((name) => cluster.stop(name)))
  await Promise.all([1, 2].map((number) => cluster.startReplica(number)))
  const sandbox = await until(() => server.create().catch(() => undefined))
  await until(() => server.move(sandbox).catch(() => undefined))
  expect((await sandbox.commands.run('echo renewed')).stdout).toBe('renewed\n')
})
