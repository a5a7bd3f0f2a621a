import { createHash, randomBytes } from 'node:crypto'
import { closeSync, createReadStream, statSync } from 'node:fs'
import { mkdir, mkdtemp, open, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import type { Sandbox } from 'e2b'
import { MiB } from '../src/common/limits.ts'
import { IMAGE_FILE } from '../src/images/image.ts'
import { Cgroup, locateCgroup } from '../src/linux/cgroup.ts'
import { socketPair } from '../src/linux/unix-sockets.ts'
import { gvisor } from '../src/runtimes/gvisor/gvisor.ts'
import { NetworkNamespace } from '../src/worker/machine/network-namespace.ts'
import { pathsIn } from '../test/support/machine-state.ts'
import type { Server } from '../test/support/server.ts'
import { stateOf } from '../test/support/stored.ts'
import { until } from '../test/support/until.ts'
import { elapsed, type Row, RUNS, repeat, summarize } from './report.ts'
import { create } from './target.ts'
import { sum } from './usage.ts'

/** Fills its memory with new random bytes for each line of input. */
const holder = (mebibytes: number) => `
import os, sys
held = [None] * ${mebibytes}
for line in sys.stdin:
    for at in range(len(held)): held[at] = os.urandom(2**20)
    open('filled', 'w').close()`

/** The longest that a caller waits for an answer while the sandbox moves. */
async function stallOfMove(server: Server, sandbox: Sandbox): Promise<number> {
  let [longest, moved] = [0, false]
  const ask = async () => {
    while (!moved) longest = Math.max(longest, await Bun.sleep(5).then(() => elapsed(() => sandbox.files.exists('/'))))
  }
  await Promise.all([ask(), server.move(sandbox).finally(() => (moved = true))])
  return longest
}

/** The least that any move must do, done plainly to the same guest: no fence, no chunks, no reading back. */
async function plainMove(server: Server, sandbox: Sandbox): Promise<number> {
  const { site, pins, resources } = server.guests(sandbox)[0].guest
  const artifact = (digest: string) => join(server.dataDir, 'artifacts', digest)
  const folder = await mkdtemp(join(server.dataDir, 'plain-'))
  const [saved, name] = [join(folder, 'saved'), `berth-${randomBytes(8).toString('hex')}`]
  const cgroup = new Cgroup(locateCgroup(name))
  const sockets = socketPair()
  using network = await NetworkNamespace.create()
  await mkdir(saved)
  cgroup.create({ memoryBytes: 2 * resources.memoryMiB * MiB, cpus: resources.cpus, tasks: 8192 })
  try {
    return await elapsed(async () => {
      await gvisor.checkpoint(site, saved)
      await using packed = await open(join(folder, 'packed'), 'w')
      const hash = createHash('sha256')
      for (const file of await readdir(saved)) {
        for await (const bytes of createReadStream(join(saved, file), { highWaterMark: 4 * MiB })) {
          hash.update(bytes)
          await packed.writeFile(Bun.zstdCompressSync(bytes, { level: 1 }))
        }
      }
      await packed.sync()
      const files = { imageFile: join(artifact(pins.image), IMAGE_FILE), agentFolder: artifact(pins.agent) }
      const links = { networkPath: network.path, transportFd: sockets[0] }
      const restore = { folder: saved, isShared: false }
      await gvisor.start({ name, folder, build: site.build, cgroup, resources, restore, ...files, ...links })
    })
  } finally {
    for (const fd of sockets) closeSync(fd)
    await cgroup.destroy()
    await rm(folder, { recursive: true })
  }
}

/** The bytes of a paused sandbox's snapshot, by the inode that holds them. A chunk that is reused keeps its inode. */
function storedOf(server: Server, sandbox: Sandbox): Map<string, number> {
  const paths = pathsIn(server, `snapshots/${stateOf(server, sandbox).snapshot.id}/**`)
  const files = paths.map((path) => statSync(path)).filter((stats) => stats.isFile())
  return new Map(files.map(({ ino, birthtimeMs, size }) => [`${ino} ${birthtimeMs}`, size]))
}

export async function* moves(server: Server): AsyncGenerator<Row> {
  for (const mebibytes of [32, 512]) {
    const sandbox = await create(server.client)
    await sandbox.files.write('holder.py', holder(mebibytes))
    const { pid } = await sandbox.commands.run('python3 holder.py', { background: true, stdin: true, timeoutMs: 0 })
    // A virtual machine cannot be saved behind its worker's back, as that cuts its transport.
    const hasFloor = (await server.execution(sandbox)).runtime === 'gvisor'
    const settled = () => until(() => server.guests(sandbox).length === 1).then(() => Bun.sleep(500))
    const refill = async () => {
      await sandbox.commands.sendStdin(pid, '\n')
      await until(() => sandbox.files.exists('filled'))
      await sandbox.files.remove('filled')
      await settled()
    }
    const pauseAndResume = async () => {
      const pausing = await elapsed(() => sandbox.pause())
      const stored = storedOf(server, sandbox)
      return { stored, ms: pausing + (await elapsed(() => sandbox.connect())) }
    }

    const samples = await repeat(RUNS, async () => {
      await refill()
      const plain = hasFloor && (await plainMove(server, sandbox))
      await settled()
      const moved = await stallOfMove(server, sandbox)
      await refill()
      const first = await pauseAndResume()
      await sandbox.commands.run('head -c 1M /dev/urandom >change')
      await settled()
      const second = await pauseAndResume()
      const added = [...second.stored].flatMap(([inode, size]) => (first.stored.has(inode) ? [] : size))
      const share = (100 * sum(added)) / sum([...first.stored.values()])
      return { plain, moved, paused: first.ms, again: second.ms, share }
    })
    await sandbox.kill()

    const each = (figure: string) => samples.map((sample) => sample[figure])
    const beside = hasFloor ? { plain: each('plain') } : undefined
    yield summarize(`holding ${mebibytes} MiB of random memory: a move's stall`, 'ms', each('moved'), beside)
    yield summarize('a pause and a resume', 'ms', each('paused'), beside)
    yield summarize('the same again, after writing 1 MiB', 'ms', each('again'), beside)
    yield summarize('what that second pause stores', '% of the first', each('share'))
  }
}
