import assert from 'node:assert/strict'
import { readFileSync, truncateSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import type { Server } from '../test/support/server.ts'
import { Endpoint } from './endpoint.ts'
import { curl } from './load.ts'
import { type Row, summarize } from './report.ts'
import { create } from './target.ts'

const GiB = 2 ** 30
/** Makes the kernel start a process's peak again from its present size. */
const RESET_PEAK = '5'

const mebibytes = (status: string, field: string) => Number(new RegExp(`${field}:\\s+(\\d+)`).exec(status)[1]) / 1024
const statusOf = (pid: number) => readFileSync(`/proc/${pid}/status`, 'utf8')

/** How far each of Berth's processes grows while 1 GiB goes up and comes down. */
export async function* memoryGrowth(server: Server): AsyncGenerator<Row> {
  const sandbox = await create(server.client)
  const { worker } = await server.execution(sandbox)
  const { bridge } = server.guests(sandbox)[0].guest.processes
  const pids = { 'control process': server.pidOf('control'), worker: server.pidOf(worker), bridge: bridge.pid }
  const before = Object.values(pids).map((pid) => {
    writeFileSync(`/proc/${pid}/clear_refs`, RESET_PEAK)
    return mebibytes(statusOf(pid), 'VmRSS')
  })

  // gVisor keeps no peak, so the agent is sampled.
  const agentSize = async () => mebibytes(await sandbox.files.read('/proc/1/status'), 'VmRSS')
  const agent = [await agentSize()]
  let done = false
  const sample = async () => {
    while (!done) agent.push(await Bun.sleep(20).then(agentSize))
  }
  const transfer = async () => {
    const endpoint = Endpoint.of(sandbox, server.url)
    const [url, zeros] = [endpoint.fileUrl('large'), join(server.dataDir, 'zeros')]
    writeFileSync(zeros, '')
    truncateSync(zeros, GiB)
    await curl(url, { ...endpoint.headers(), 'content-type': 'application/octet-stream' }, '-XPOST', '-T', zeros)
    assert.equal((await curl(url, endpoint.headers())).received, GiB)
    done = true
  }
  await Promise.all([sample(), transfer()])

  const growth = Object.entries(pids).map(
    ([name, pid], at) => [name, mebibytes(statusOf(pid), 'VmHWM') - before[at]] as const,
  )
  await sandbox.kill()
  for (const [name, grown] of [...growth, ['agent', Math.max(...agent) - agent[0]] as const]) {
    yield summarize(`1 GiB up and down: growth of the ${name}`, 'MiB', [grown])
  }
}
