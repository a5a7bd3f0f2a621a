import assert from 'node:assert/strict'
import { mkdir, mkdtempDisposable, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { run } from '../src/common/run.ts'
import { IMAGE_FILE } from '../src/images/image.ts'
import { APART } from '../src/runtimes/gvisor/gvisor.ts'
import { NetworkNamespace } from '../src/worker/machine/network-namespace.ts'
import { Server } from '../test/support/server.ts'
import { until } from '../test/support/until.ts'
import { Endpoint } from './endpoint.ts'
import { elapsed, type Row, repeat, summarize } from './report.ts'

const RUNS = 15
const BURST = 50
const BURSTS = 3
const BARE = 'bare runsc'

/** By bare HTTP. The sandbox is left for the caller to remove. */
async function firstCommand(server: Server) {
  const start = performance.now()
  const { status, body } = await server.api('POST', '/sandboxes', { templateID: 'base' })
  const created = performance.now() - start
  assert.equal(status, 201, body.message)
  const endpoint = Endpoint.of({ ...body, sandboxId: body.sandboxID }, server.url)
  assert.equal(await endpoint.run('echo hello'), 'hello\n')
  return {
    created,
    answered: performance.now() - start,
    remove: () => server.api('DELETE', `/sandboxes/${body.sandboxID}`),
  }
}

/**
 * The floor: `runsc run` of the same shell on the same image, with a cgroup and a network but no agent or gateway.
 * Its namespaces are made beforehand. Returns the time until all of `count` have ended.
 */
async function bareRunsc(server: Server) {
  const sandbox = await server.create()
  const { pins, site } = server.guests(sandbox)[0].guest
  await sandbox.kill()
  if (pins.runtime.name !== 'gvisor') return undefined
  const annotations = {
    'dev.gvisor.spec.rootfs.source': join(server.dataDir, 'artifacts', pins.image, IMAGE_FILE),
    'dev.gvisor.spec.rootfs.type': 'erofs',
    'dev.gvisor.spec.rootfs.overlay': 'memory',
  }
  const args = ['/bin/bash', '-l', '-c', 'echo hello']
  const process = { cwd: '/', user: { uid: 1000, gid: 1000 }, args, env: ['HOME=/home/user'] }

  return async (count: number) => {
    await using stack = new AsyncDisposableStack()
    const commands = await repeat(count, async () => {
      const { path: folder } = stack.use(await mkdtempDisposable(join(server.dataDir, 'bare-')))
      const linux = { namespaces: [{ type: 'network', path: stack.use(await NetworkNamespace.create()).path }] }
      await mkdir(join(folder, 'rootfs'))
      const spec = { ociVersion: '1.0.2', root: { path: 'rootfs' }, process, linux, annotations }
      await writeFile(join(folder, 'config.json'), JSON.stringify(spec))
      const flags = [`--root=${folder}/state`, '--directfs=false', 'run', `--bundle=${folder}`]
      return [...APART, join(site.build, 'runsc'), ...flags, `berth-bare-${folder.slice(-6)}`]
    })
    return await elapsed(() => Promise.all(commands.map(async (line) => assert.deepEqual(await run(line), ['hello']))))
  }
}

async function poolIsFull(server: Server): Promise<void> {
  const count = async (worker: string) => {
    const metrics = await fetch(`${server.url}/berth/v1/workers/${worker}/metrics`, {
      headers: { 'x-api-key': server.key },
    })
    return Number(/^berth_pooled_guests (\d+)/m.exec(await metrics.text())[1])
  }
  await until(async () => (await count('w1')) >= 2 && (await count('w2')) >= 2)
  await Bun.sleep(200)
}

export async function* creates(server: Server): AsyncGenerator<Row> {
  const bare = await bareRunsc(server)
  const inTurns = async (server: Server, runs: number, count: number, settle: () => Promise<unknown>) => {
    const samples = await repeat(runs, async () => {
      await settle()
      const floor = await bare?.(count)
      await settle()
      const made = await Promise.all(Array.from({ length: count }, () => firstCommand(server)))
      for (const { remove } of made) await remove()
      return { floor, created: made[0].created, answered: Math.max(...made.map(({ answered }) => answered)) }
    })
    const beside = bare && { [BARE]: samples.map(({ floor }) => floor) }
    return (figure: 'created' | 'answered', measure: string) =>
      summarize(
        measure,
        'ms',
        samples.map((sample) => sample[figure]),
        beside,
      )
  }

  const pooled = await inTurns(server, RUNS, 1, () => poolIsFull(server))
  yield pooled('created', 'from the pool: create')
  yield pooled('answered', "from the pool: create, to a first command's result")

  const unpooled = await Server.start('--pool-size', '0')
  try {
    const settle = () => Bun.sleep(300)
    yield (await inTurns(unpooled, RUNS, 1, settle))('answered', "with no pool: create, to a first command's result")
    yield (await inTurns(unpooled, BURSTS, BURST, settle))(
      'answered',
      `with no pool: ${BURST} at once, to the last result`,
    )
  } finally {
    await unpooled.close()
  }
}
