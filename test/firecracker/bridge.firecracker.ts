import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { existsSync, linkSync, readdirSync, readFileSync, readlinkSync, renameSync, rmSync, statSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import { SocketFolder } from '../../src/channels/socket-folder.ts'
import { HOUR } from '../../src/common/limits.ts'
import { deny, refresh } from '../../src/identity/verdict.ts'
import { fileIdentity } from '../../src/linux/process-identity.ts'
import { firecracker } from '../../src/runtimes/firecracker/firecracker.ts'
import { Jail, jailed, uidOf } from '../../src/runtimes/firecracker/jail.ts'
import { identityOf } from '../support/bare-bridge.ts'
import { sh } from '../support/envd.ts'
import { isAlive, soleGuest } from '../support/machine-state.ts'
import { expectRefused, expectServed, probe } from '../support/probe.ts'
import { Server } from '../support/server.ts'
import { StandInEdge } from '../support/stand-in-edge.ts'
import { republish, stateOf } from '../support/stored.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
const edge = new StandInEdge(server)
const [sandbox, neighbour] = [await server.create(), await server.create()]
afterAll(() => {
  edge[Symbol.dispose]()
  return server.close()
})

async function machineOf(of = sandbox) {
  const { site, processes } = (await soleGuest(server, of)).guest
  return { ...site, process: processes.runtime, bridge: processes.bridge, jail: new Jail(site) }
}
const [own, other] = [await machineOf(), await machineOf(neighbour)]

/** Had a byte reached either agent, it would have dropped its bridge for the new connection. */
async function expectDistrust(dialled: Promise<unknown>, why: string): Promise<void> {
  await expect(dialled).rejects.toMatchObject({ refusal: deny('bridge'), message: expect.stringContaining(why) })
  for (const each of [sandbox, neighbour]) await each.files.exists('/')
  expect([own, other].map(({ bridge }) => isAlive(bridge.pid))).toEqual([true, true])
}

/** Puts the real socket back afterwards. */
function displace(name: 'api' | 'vsock'): Disposable {
  const [path, aside] = [own.jail.pathOf(name), `${own.jail.pathOf(name)}.aside`]
  renameSync(path, aside)
  return { [Symbol.dispose]: () => renameSync(aside, path) }
}

async function listenInstead(name: 'api' | 'vsock') {
  const heard = { connections: 0, bytes: 0 }
  const listener = createServer((socket) => {
    heard.connections++
    socket.on('data', (bytes) => (heard.bytes += bytes.length)).on('error', () => {})
  })
  using jail = new SocketFolder(own.jail.root)
  await once(listener.listen(jail.pathOf(`${jailed[name]}.foreign`)), 'listening')
  renameSync(`${own.jail.pathOf(name)}.foreign`, own.jail.pathOf(name))
  return { heard, [Symbol.dispose]: () => void listener.close() }
}

test('each machine has a uid, a root, a network and a cgroup of its own, and cannot change its root', () => {
  for (const { process, jail, name } of [own, other]) {
    const read = (file: string) => readFileSync(`/proc/${process.pid}/${file}`, 'utf8')
    expect(read('status')).toMatch(new RegExp(`^Uid:(\\s+${uidOf(process.pid)}){4}$[^]*^CapEff:\\s+0+$`, 'm'))
    expect(read('cgroup')).toContain(`/${name}/guest`)
    expect(fileIdentity(`/proc/${process.pid}/root`)).toBe(fileIdentity(jail.root))
    expect(readdirSync(`/proc/${process.pid}/root`)).not.toContain('etc')
    for (const folder of ['.', 'dev', 'dev/net', 'run']) {
      expect(statSync(join(jail.root, folder))).toMatchObject({ uid: 0, mode: 0o40711 })
    }
    expect(read('limits')).toMatch(new RegExp(`^Max file size +${statSync(jail.pathOf('disk')).size} `, 'm'))
  }
  const networks = [own.process, other.process, process].map(({ pid }) => readlinkSync(`/proc/${pid}/ns/net`))
  expect(new Set(networks).size).toBe(3)
})

test("both map the template's one memory file, privately, and have touched little of it", () => {
  const [memory, others] = [own, other].map(({ jail }) => statSync(jail.pathOf('memory')))
  expect([memory.ino, memory.uid, memory.mode & 0o777]).toEqual([others.ino, 0, 0o444])
  const maps = readFileSync(`/proc/${own.process.pid}/smaps`, 'utf8')
  const [, written] = /rw-p .* \/memory\n[\s\S]*?Anonymous:\s+(\d+) kB/.exec(maps) ?? []
  expect(Number(written)).toBeLessThan(64 * 1024)
})

test.each(['vsock', 'api'] as const)('a replaced %s listener is refused, and hears not a byte', async (name) => {
  using _ = displace(name)
  using foreign = await listenInstead(name)
  await expectDistrust(firecracker.dial(own, 60_000), `process ${process.pid} (uid 0) listens where Firecracker should`)
  expect(foreign.heard).toEqual({ connections: 1, bytes: 0 })
})

test("another machine's socket is refused", async () => {
  using _ = displace('vsock')
  linkSync(other.jail.pathOf('vsock'), own.jail.pathOf('vsock'))
  await expectDistrust(firecracker.dial(own, 60_000), `process ${other.process.pid} (uid`)
})

test('another machine is refused though its process, sockets and uid all agree: it is not this guest', async () => {
  renameSync(other.jail.root, `${other.jail.root}.aside`)
  renameSync(own.jail.root, other.jail.root)
  try {
    await expectDistrust(firecracker.dial({ ...other, process: own.process }, 60_000), 'runs another virtual machine')
  } finally {
    renameSync(other.jail.root, own.jail.root)
    renameSync(`${other.jail.root}.aside`, other.jail.root)
  }
})

test.each([
  ['a reused PID', { started: identityOf(process.pid).started }, 'has another start time'],
  ['a changed executable', { executable: other.process.executable }, 'runs another executable'],
])('%s is refused', (_, change, why) =>
  expectDistrust(firecracker.dial({ ...own, process: { ...own.process, ...change } }, 60_000), why),
)

test('the connection after a snapshot is a new activation of the same generation, and the old one is refused', async () => {
  const before = edge.capture(neighbour)
  await neighbour.createSnapshot()
  const after = edge.capture(neighbour)
  expect(after.execution).toEqual({ ...before.execution, activation: before.execution.activation + 1 })
  expect((await machineOf(neighbour)).process).toEqual(other.process)
  await expectRefused(await probe(edge, before), refresh('activation'), neighbour)
  await expectServed(await probe(edge, after), neighbour)
})

test('that connection passes every check again, and a machine that fails them is restored in a new jail', async () => {
  await sandbox.files.write('kept', 'through it all')
  const { generation } = await server.execution(sandbox)
  rmSync(own.jail.pathOf('vsock'))
  using foreign = await listenInstead('vsock')
  await sandbox.createSnapshot()
  await until(async () => (await server.execution(sandbox)).generation > generation)
  expect(await sandbox.files.read('kept')).toBe('through it all')
  expect([foreign.heard.connections > 0, foreign.heard.bytes]).toEqual([true, 0])
})

test('a worker that dies in mid-snapshot loses no dirty page', async () => {
  await sh(sandbox, 'head -c 4M /dev/urandom >/dev/shm/held; sha256sum /dev/shm/held >sum')
  const { jail, folder } = await machineOf()
  const interrupted = sandbox.createSnapshot().catch(() => {})
  await until(() => existsSync(jail.pathOf('nextState')) || existsSync(join(folder, 'memory.latest')))
  process.kill(server.pidOf('w1'), 'SIGKILL')
  await interrupted
  await sh(sandbox, 'true', { timeoutMs: 0 })
  await sandbox.pause()
  await sandbox.connect({ timeoutMs: HOUR })
  expect(await sh(sandbox, 'sha256sum -c sum')).toBe('/dev/shm/held: OK')
})

test('a snapshot that Firecracker cannot load is refused with its reason, kept, and leaves no jail', async () => {
  await neighbour.pause()
  const { snapshot } = stateOf(server, neighbour)
  republish(server, snapshot.id, (manifest) => ({
    ...manifest,
    files: { ...manifest.files, state: { size: 4096, chunks: [] } },
  }))
  const answer = await server.api('POST', `/sandboxes/${neighbour.sandboxId}/connect`, {})
  expect(answer.body).toMatchObject({ code: 422, message: expect.stringContaining('refused PUT /snapshot/load') })
  expect([(await neighbour.getInfo()).state, server.guests(neighbour)]).toEqual(['paused', []])
})

test("a kernel's panic is reported in its own words", async () => {
  await sandbox.commands.run('echo c >/proc/sysrq-trigger', { user: 'root', timeoutMs: 0 }).catch(() => {})
  await expect(sandbox.files.exists('/')).rejects.toThrow('Kernel panic - not syncing: sysrq triggered crash')
  await until(() => server.guests(sandbox).length === 0)
})
