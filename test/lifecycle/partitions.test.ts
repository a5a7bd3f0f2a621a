import { expect, test } from 'bun:test'
import { join } from 'node:path'
import { meet } from '../../src/cli/setup/requirements.ts'
import { run } from '../../src/common/run.ts'

test('with workers partitioned, stopped and killed, two executions never serve at once and nothing leaks', async () => {
  await meet([{ need: 'ip', package: 'iproute2', problem: Bun.which('ip') ? undefined : 'not installed' }], console.log)
  // A network of their own, so that no link or address is added to the machine's.
  const tests = join(import.meta.dir, 'partitions.isolated.ts')
  const summary = await run(
    ['unshare', '--net', '--', process.execPath, 'test', '--timeout=120000', tests],
    console.log,
  )
  expect(summary.join('\n')).toMatch(/^ *[1-9]\d* pass\n *0 fail/m)
}, 600_000)
