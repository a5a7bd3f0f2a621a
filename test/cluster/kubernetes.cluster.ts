import { afterEach, expect, test } from 'bun:test'
import { writeFileSync } from 'node:fs'
import type { Sandbox } from 'e2b'
import { join } from '../../src/channels/join.ts'
import { HOUR } from '../../src/common/limits.ts'
import type { Placement, WorkerId } from '../../src/identity/execution.ts'
import {
  command,
  download,
  portConnection,
  terminal,
  upload,
  watch,
  withStreamsInFlight,
} from '../support/in-flight.ts'
import { recover } from '../support/machine-state.ts'
import { PortApp } from '../support/port-app.ts'
import type { Target } from '../support/stand-in-edge.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'
import { PodEdge } from './support/kubernetes/pod-edge.ts'
import { NAMESPACE, Release } from './support/kubernetes/release.ts'
import { LAST_POD_ADDRESS } from './support/kubernetes/settings.ts'

// Two replicas, and two workers with two slots each. The node and all on it end with this process.

const release = await Release.install()
const { server, node } = release
const [FIRST, SECOND] = ['berth-worker-0', 'berth-worker-1'] as [WorkerId, WorkerId]

afterEach(async () => {
  if (!(await release.get('service/berth'))) return
  for (const { sandboxID } of (await server.api('GET', '/v2/sandboxes')).body) {
    await server.api('DELETE', `/sandboxes/${sandboxID}`)
  }
  expect((await release.logs()).split('\n').filter((line) => line.includes('"level":50'))).toEqual([])
})

const witness = async () => Witness.start(await server.create({ timeoutMs: HOUR }))
const stateOf = async ({ sandboxId }: Sandbox) => (await server.api('GET', `/sandboxes/${sandboxId}`)).body.state

const guestCgroups = async () =>
  (await node.run('find', '/sys/fs/cgroup', '-ignore_readdir_race', '-name', 'guest')).split('\n').filter(Boolean)

async function place(sandbox: Sandbox, worker: string): Promise<void> {
  if ((await server.execution(sandbox)).worker !== worker) await server.move(sandbox, worker)
}

const placed = (target: Target, change: Partial<Placement>): Target => ({
  ...target,
  execution: { ...target.execution, placement: { ...target.execution.placement, ...change } },
})
const stale = (reason: string) => ({ verdict: 'RefreshRoute', reason, forwarded: false })

test('an installed chart runs commands, serves a port, pauses, resumes and moves', async () => {
  const counting = await witness()
  const { sandbox } = counting
  const app = await PortApp.start(server, sandbox)
  const served = async () => {
    await counting.step()
    expect((await app.seen('/there')).line).toContain('GET /there')
    const { worker, ...execution } = await server.execution(sandbox)
    expect(execution).toMatchObject({ substrate: 'kubernetes', podUid: (await release.pod(worker)).uid })
    return worker
  }
  await served()
  await sandbox.pause()
  await sandbox.connect()
  const before = await served()
  await server.move(sandbox)
  expect(await served()).not.toBe(before)
})

test("a sandbox's cgroups lie under its container's", async () => {
  const { worker } = await server.execution(await server.create())
  const [{ container }, ...pods] = await Promise.all([worker, FIRST, SECOND].map((name) => release.pod(name)))
  const folders = await guestCgroups()
  expect(folders.some((folder) => folder.includes(container))).toBe(true)
  // The other worker has guests too, in its pool.
  expect(folders.filter((folder) => !pods.some(({ container }) => folder.includes(container)))).toEqual([])
})

test('replicas are restricted pods that can only review tokens, and workers can do nothing in Kubernetes', async () => {
  const rights = async (account: string) =>
    (await release.kubectl('auth', 'can-i', '--list', `--as=system:serviceaccount:${NAMESPACE}:${account}`))
      .split('\n')
      .map((line) => line.split(/\s+/).join(' '))
  const anyones = await rights('default')
  const granted = async (account: string) => (await rights(account)).filter((right) => !anyones.includes(right))
  expect(await granted('berth-control')).toEqual(['tokenreviews.authentication.k8s.io [] [] [create]'])
  expect(await granted('berth-worker')).toEqual([])

  const label = 'pod-security.kubernetes.io/enforce=restricted'
  const { stderr } = await node.attempt('kubectl', 'label', '--dry-run=server', 'namespace', NAMESPACE, label)
  expect(stderr).toContain(`${FIRST} (and 1 other pod): privileged`)
  expect(stderr).not.toContain('berth-control')
})

test("only a token that is bound to a worker's own pod joins", async () => {
  const address = `tls://${(await release.get('service/berth-control')).spec.clusterIP}:7400`
  const trustKey = (await release.keys()).BERTH_TRUST_KEY as string
  const joinWith = async (name: string, ...request: string[]) => {
    const token = (await release.kubectl('create', 'token', ...request)).trim()
    return join(address, name as WorkerId, { trustKey, credential: { kind: 'pod', token } })
  }
  const boundTo = (pod: string) => ['--bound-object-kind=Pod', `--bound-object-name=${pod}`]
  const replica = (await release.get('pods')).items[0].metadata.name
  const audience = '--audience=berth'
  const refusals: [string, ...Parameters<typeof joinWith>][] = [
    [`${NAMESPACE}:berth-control, not of`, replica, 'berth-control', audience, ...boundTo(replica)],
    ['not bound to a pod', FIRST, 'berth-worker', audience],
    ['audience', FIRST, 'berth-worker', ...boundTo(FIRST)],
    [`for the pod ${SECOND}`, FIRST, 'berth-worker', audience, ...boundTo(SECOND)],
  ]
  for (const [why, ...attempt] of refusals) {
    const refusal = { code: 'unauthenticated', message: expect.stringContaining(why) }
    await expect(joinWith(...attempt)).rejects.toMatchObject(refusal)
  }
  const { podUid } = await joinWith(FIRST, 'berth-worker', audience, ...boundTo(FIRST))
  expect(podUid).toBe((await release.pod(FIRST)).uid)
})

test('a bad setting is named, and an existing Secret takes the place of the generated one', async () => {
  await expect(release.helm('upgrade', '--set=worker.slot=3')).rejects.toThrow('slot')
  await expect(release.helm('upgrade', '--set=store.url=bucket')).rejects.toThrow(/store.url/)
  const others = '--set=existingSecret=ours,tlsSecret=certificate,worker.cacheVolume=null'
  const manifests = await release.helm('upgrade', '--dry-run=server', others)
  expect(manifests).toContain('{name: "ours", key: BERTH_MASTER_KEY}')
  expect(manifests).not.toContain('berth-keys')
})

test("a pod replaced under the same name and address refuses its predecessor's capabilities", async () => {
  const counting = await witness()
  const { sandbox } = counting
  await place(sandbox, FIRST)
  const [edge, before] = [await PodEdge.of(release), await release.pod(FIRST)]
  const old = await edge.select(sandbox)
  expect((await edge.present(old, 'ping', {})).verdict).toBe('Accept')

  writeFileSync(
    LAST_POD_ADDRESS,
    before.address.replace(/\d+$/, (last) => `${Number(last) - 1}`),
  )
  await release.kubectl('delete', 'pod', FIRST)
  const after = await release.pod(FIRST, ({ uid }) => uid !== before.uid)
  expect(after.address).toBe(before.address)
  expect(await edge.present(old, 'ping', {})).toEqual(stale('no_record'))

  await server.move(sandbox, FIRST)
  const current = await edge.select(sandbox)
  expect(await edge.present(old, 'ping', {})).toEqual(stale('generation'))
  expect(await edge.present(placed(current, { podUid: before.uid }), 'ping', {})).toEqual(stale('pod'))
  expect((await edge.present(placed(current, { podUid: after.uid }), 'ping', {})).verdict).toBe('Accept')
  await counting.step()
})

test('a container restarted in the same pod is told apart, and its sandboxes are lost until recovered', async () => {
  const counting = await witness()
  const { sandbox } = counting
  await place(sandbox, FIRST)
  await counting.step()
  const { snapshotId } = await sandbox.createSnapshot()
  await counting.step()
  const [edge, before] = [await PodEdge.of(release), await release.pod(FIRST)]
  const old = await edge.select(sandbox)
  expect((await edge.present(old, 'ping', {})).verdict).toBe('Accept')

  await node.run('ctr', '--namespace=k8s.io', 'tasks', 'kill', '--signal=KILL', before.container)
  expect((await release.pod(FIRST, ({ restarts }) => restarts > before.restarts)).uid).toBe(before.uid)
  await until(async () => (await server.events(sandbox)).some(({ kind }: { kind: string }) => kind === 'lost'))
  await expect(sandbox.connect()).rejects.toThrow(`/berth/v1/sandboxes/${sandbox.sandboxId}/recover`)
  expect(await edge.present(old, 'ping', {})).toMatchObject({ verdict: 'RefreshRoute', forwarded: false })

  expect((await recover(server, sandbox, snapshotId)).status).toBe(200)
  await new Witness(sandbox, 1).step()
  await place(sandbox, FIRST)
  const current = await edge.select(sandbox)
  expect(current.execution.placement.podUid).toBe(before.uid)
  expect(await edge.present(placed(current, old.execution.placement), 'ping', {})).toEqual(stale('boot'))
  expect((await edge.present(current, 'ping', {})).verdict).toBe('Accept')
})

test("an upgrade that replaces every worker drops no client's stream, and keeps the keys", async () => {
  const [one, other] = [await witness(), await witness()]
  await place(one.sandbox, FIRST)
  await place(other.sandbox, SECOND)
  const [keys, ...before] = await Promise.all([release.keys(), release.pod(FIRST), release.pod(SECOND)])
  const roll = async () => {
    await release.helm('upgrade', '--set=worker.podAnnotations.round=second')
    await release.kubectl('rollout', 'status', 'statefulset/berth-worker')
  }
  const port = (of: Sandbox) => portConnection(server, of)
  const rollUnderOther = () => withStreamsInFlight(other.sandbox, roll, [command, port, upload])
  await withStreamsInFlight(one.sandbox, rollUnderOther, [command, terminal, watch, download])

  const after = await Promise.all([release.pod(FIRST), release.pod(SECOND)])
  expect(new Set([...before, ...after].map(({ uid }) => uid)).size).toBe(4)
  for (const each of [one, other]) await each.step()
  expect(await release.keys()).toEqual(keys)
})

test('with no room elsewhere, a stopping pod pauses its sandboxes, and they resume on access', async () => {
  const all = await Promise.all([1, 2, 3, 4].map(witness))
  for (const each of all) await each.step()
  const workers = await Promise.all(all.map(async ({ sandbox }) => (await server.execution(sandbox)).worker))
  const full = await server.api('POST', '/sandboxes', { templateID: 'base' })
  expect([full.status, full.headers.has('retry-after')]).toEqual([503, true])

  await release.kubectl('scale', 'statefulset/berth-worker', '--replicas=1')
  await release.kubectl('wait', '--for=delete', '--timeout=5m', `pod/${SECOND}`)
  const states = await Promise.all(all.map(({ sandbox }) => stateOf(sandbox)))
  expect(states).toEqual(workers.map((worker) => (worker === SECOND ? 'paused' : 'running')))

  await release.kubectl('scale', 'statefulset/berth-worker', '--replicas=2')
  await release.pod(SECOND)
  for (const each of all) await each.step()
})

test('an uninstall ends even a pod that cannot drain, whose sandboxes are frozen, and keeps the keys', async () => {
  const keys = await release.keys()
  await server.create({ timeoutMs: HOUR })
  await release.kubectl('scale', 'deployment/berth-control', '--replicas=0')
  const frozen = 'find /sys/fs/cgroup -path "*/guest/*freeze*" -type f -exec grep -lx -e FROZEN -e 1 {} + || true'
  await until(() => Bun.sleep(500).then(() => node.run('sh', '-c', frozen)), { ms: 180_000 })

  await node.run('helm', 'uninstall', 'berth', '--namespace', NAMESPACE)
  await release.kubectl('wait', '--for=delete', '--timeout=3m', 'pods', '--all')
  expect(await guestCgroups()).toEqual([])
  expect(await release.keys()).toEqual(keys)
})
