import { createHash, randomBytes } from 'node:crypto'
import { closeSync, createReadStream } from 'node:fs'
import { mkdir, mkdtemp, open, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import type { Sandbox } from 'e2b'
import { MiB } from '../src/common/limits.ts'
import { IMAGE_FILE } from '../src/images/image.ts'
import { Cgroup, locateCgroup } from '../src/linux/cgroup.ts'
import { socketPair } from '../src/linux/unix-sockets.ts'
import { gvisor } from '../src/runtimes/gvisor/gvisor.ts'
import { NetworkNamespace } from '../src/worker/machine/network-namespace.ts'
import type { Server } from '../test/support/server.ts'
import { until } from '../test/support/until.ts'
import { elapsed, type Row, RUNS, summarize } from './report.ts'
import { create } from './target.ts'

/** Fills its memory with new random bytes for each line of input. */
const holder = (mebibytes: number) => `
import os, sys
held = [None] * ${mebibytes}
for line in sys.stdin:
    for at in range(len(held)): held[at] = os.urandom(2**20)
    print(end='.', flush=True)`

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

export async function* moves(server: Server): AsyncGenerator<Row> {
  for (const mebibytes of [32, 512]) {
    const sandbox = await create(server.client)
    await sandbox.files.write('holder.py', holder(mebibytes))
    const process = await sandbox.commands.run('python3 holder.py', { background: true, stdin: true, timeoutMs: 0 })
    // A virtual machine cannot be saved behind its worker's back, as that cuts its transport.
    const hasFloor = (await server.execution(sandbox)).runtime === 'gvisor'
    const samples = { plain: [], moved: [], again: [] }
    const settled = () => until(() => server.guests(sandbox).length === 1).then(() => Bun.sleep(500))
    for (let run = 1; run <= RUNS; run++) {
      await process.sendStdin('\n')
      await until(() => process.stdout.length === run)
      if (hasFloor) samples.plain.push(await plainMove(server, sandbox))
      await settled()
      samples.moved.push(await stallOfMove(server, sandbox))
      await settled()
      samples.again.push(await stallOfMove(server, sandbox))
      await settled()
    }
    await sandbox.kill()
    const holding = `holding ${mebibytes} MiB of random memory`
    yield summarize(`a move's stall, ${holding}`, 'ms', samples.moved)
    yield summarize('the same, with memory unchanged since the last move', 'ms', samples.again)
    if (!hasFloor) continue
    yield summarize('a plain checkpoint, hash, compress, fsync and restore of it', 'ms', samples.plain)
    yield summarize(
      'the stall over the plain move',
      'times',
      samples.moved.map((stall, run) => stall / samples.plain[run]),
    )
  }
}
