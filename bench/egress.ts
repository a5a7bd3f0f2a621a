import { Readable } from 'node:stream'
import { KiB, MiB } from '../src/common/limits.ts'
import { inEmptyNetwork, Lab } from '../test/support/egress-lab.ts'
import { LARGE_MIB, type Row, RUNS, summarize } from './report.ts'

// Timed by curl inside a sandbox, against mocks. They need a network of their own, so this file runs itself in one.

const REQUESTS = 200

export async function* egress(): AsyncGenerator<Row> {
  const lines = await inEmptyNetwork([process.execPath, import.meta.path], () => {})
  yield* JSON.parse(lines.at(-1))
}

async function measure(): Promise<Row[]> {
  const lab = await Lab.start()
  const block = Buffer.alloc(MiB)
  const serve = (request, response) =>
    request.url === '/large'
      ? Readable.from(Array(LARGE_MIB).fill(block)).pipe(response)
      : response.end(block.subarray(0, KiB))
  await Promise.all([lab.http(serve, 80), lab.https('a.test', serve, 443)])
  const server = await lab.startServer('--workers', '1')
  try {
    const sandbox = await server.create()
    const curl = async (figure: string, args: string) => {
      const { stdout } = await sandbox.commands.run(`curl -fsS -w '%{stderr}%{${figure}} ' ${args} 2>&1 >/dev/null`)
      return stdout.trim().split(' ').map(Number)
    }
    const latency = async (measure: string, args: string) =>
      summarize(
        measure,
        'ms',
        (await curl('time_total', `${args}/[1-${REQUESTS}]`)).map((seconds) => seconds * 1000),
      )
    const rate = async (measure: string, url: string) =>
      summarize(
        measure,
        'MiB/s',
        (await curl('speed_download', `${url}/large `.repeat(RUNS))).map((bytes) => bytes / MiB),
      )
    const rows = [
      await latency('egress: 1 KiB on a new connection', "-H 'connection: close' http://a.test"),
      await latency('egress: 1 KiB on an open connection', 'http://a.test'),
      await rate(`egress: download ${LARGE_MIB} MiB`, 'http://a.test'),
    ]
    await sandbox.updateNetwork({ rules: { 'a.test': [{ transform: { headers: { authorization: 'Bearer key' } } }] } })
    return [
      ...rows,
      await latency('egress with credentials: 1 KiB on an open connection', 'https://a.test'),
      await rate(`egress with credentials: download ${LARGE_MIB} MiB`, 'https://a.test'),
    ]
  } finally {
    await server.close()
    lab.close()
  }
}

if (import.meta.main) {
  console.log(JSON.stringify(await measure()))
  process.exit(0)
}
