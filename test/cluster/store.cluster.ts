import { expect, test } from 'bun:test'
import { join } from 'node:path'
import { meet } from '../../src/cli/setup/requirements.ts'
import { run } from '../../src/common/run.ts'
import { installS3 } from './support/s3.ts'

test('a real S3 server keeps snapshots and artifacts, and its outages lose nothing', async () => {
  await meet([{ need: 'ip', package: 'iproute2', problem: Bun.which('ip') ? undefined : 'not installed' }], console.log)
  await installS3()
  // In a network with nothing but loopback, so that neither the server nor a worker can reach any other.
  const tests = [process.execPath, 'test', '--timeout=600000', join(import.meta.dir, 'store.isolated.ts')]
  const summary = await run(
    ['unshare', '--net', 'sh', '-c', 'ip link set lo up && exec "$@"', 'sh', ...tests],
    console.log,
  )
  expect(summary.join('\n')).toMatch(/^ *[1-9]\d* pass\n *0 fail/m)
}, 1_800_000)
