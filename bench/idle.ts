import assert from 'node:assert/strict'
import type { Sandbox } from 'e2b'
import { inParallel } from '../src/common/in-parallel.ts'
import { SECOND } from '../src/common/limits.ts'
import type { Server } from '../test/support/server.ts'
import { Endpoint } from './endpoint.ts'
import { elapsed, median, type Row, RUNS, repeat, summarize } from './report.ts'
import { create } from './target.ts'
import { cpuMeter, privateMiB } from './usage.ts'

const [FEW, MANY] = [20, 200]
/** Long enough for what a start leaves behind to be collected. */
const SETTLING = 35 * SECOND
/** As long as the slowest of the things that recur. */
const WATCHED = 10 * SECOND
const READS = 2000

/** What sandboxes cost while they do nothing, after one command each. */
export async function* idle(server: Server): AsyncGenerator<Row> {
  const sandboxes: Sandbox[] = []
  const growTo = async (count: number) => {
    await inParallel(Array(count - sandboxes.length).fill(0), 4, async () => {
      const sandbox = await create(server.client)
      sandboxes.push(sandbox)
      await sandbox.commands.run('echo hello >small')
    })
    await Bun.sleep(SETTLING)
  }
  const latencies = () => {
    const endpoints = sandboxes.slice(0, FEW).map((sandbox) => Endpoint.of(sandbox, server.url))
    let turn = 0
    const read = async () => {
      const endpoint = endpoints[turn++ % FEW]
      assert.equal(await (await fetch(endpoint.fileUrl('small'), { headers: endpoint.headers() })).text(), 'hello\n')
    }
    // The first runs warm the agents up.
    return repeat(2 * RUNS, async () => median(await repeat(READS, () => elapsed(read)))).then((runs) =>
      runs.slice(RUNS),
    )
  }

  try {
    await growTo(FEW)
    const amongFew = await latencies()
    await growTo(MANY)
    const untouched = sandboxes.slice(FEW).map((sandbox) => privateMiB(server.guests(sandbox)[0]))
    yield summarize('private memory of an idle sandbox, with its bridge', 'MiB', untouched)
    const cpu = cpuMeter(server)
    const share = async () => {
      const before = cpu()
      return (await elapsed(() => Bun.sleep(WATCHED)).then((ms) => (cpu() - before) / ms)) * 100
    }
    yield summarize(`${MANY} idle sandboxes, with Berth's own processes`, '% of a core', await repeat(3, share))
    const beside = { [`among ${FEW}`]: amongFew }
    yield summarize(`a small read, among ${MANY} sandboxes`, 'ms', await latencies(), beside)
  } finally {
    await inParallel(sandboxes, 4, (sandbox) => sandbox.kill())
  }
}
