import assert from 'node:assert/strict'
import { inEmptyNetwork } from '../test/support/egress-lab.ts'
import { fetchPythonPackages, startInterpreterLab } from '../test/support/interpreter-lab.ts'
import { elapsed, type Row, RUNS, repeat, summarize } from './report.ts'

// The template is built from a mock index, which needs a network of its own, so this file runs itself in one.

const CALLS = 200

/** Jupyter's own client, beside the kernel. */
const DIRECT = `
import glob, time
from jupyter_client import BlockingKernelClient
client = BlockingKernelClient(connection_file=glob.glob('/run/berth-kernel-*/connection.json')[0])
client.load_connection_file()
client.start_channels(stdin=False, hb=False, control=False)
client.wait_for_ready()
for _ in range(${CALLS}):
    start = time.perf_counter()
    client.execute('1+1', allow_stdin=False)
    while client.get_iopub_msg()['content'].get('execution_state') != 'idle': pass
    print((time.perf_counter() - start) * 1000)
    assert client.get_shell_msg()['content']['status'] == 'ok'`

export async function* interpreter(): AsyncGenerator<Row> {
  await fetchPythonPackages(console.error)
  const lines = await inEmptyNetwork([process.execPath, import.meta.path], () => {})
  yield* JSON.parse(lines.at(-1))
}

async function measure(): Promise<Row[]> {
  const { create, prepare, close } = await startInterpreterLab()
  try {
    await prepare()
    const starts = await repeat(RUNS, async () => {
      const start = performance.now()
      const sandbox = await create()
      await sandbox.runCode('1+1')
      const took = performance.now() - start
      await sandbox.kill()
      return took
    })
    const sandbox = await create()
    const [through, direct, ratios]: number[][] = [[], [], []]
    const median = (samples: number[]) => summarize('', '', samples).median
    // In turns, so that a change in the machine's load falls on both.
    for (let run = 0; run < RUNS; run++) {
      const ours = await repeat(CALLS, () =>
        elapsed(async () => assert.equal((await sandbox.runCode('1+1')).text, '2')),
      )
      const { stdout } = await sandbox.commands.run('python3 -c "$DIRECT"', { envs: { DIRECT } })
      const theirs = stdout.trim().split('\n').map(Number)
      through.push(...ours)
      direct.push(...theirs)
      ratios.push(median(ours) / median(theirs))
    }
    return [
      summarize('create a code interpreter, and run `1+1`', 'ms', starts),
      summarize('`runCode("1+1")`', 'ms', through),
      summarize('the same, straight to the kernel from inside', 'ms', direct),
      summarize('`runCode` over the direct call', 'times', ratios),
    ]
  } finally {
    await close()
  }
}

if (import.meta.main) console.log(JSON.stringify(await measure()))
