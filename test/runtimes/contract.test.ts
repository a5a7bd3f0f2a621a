import { expect, test } from 'bun:test'
import { join } from 'node:path'
import { inEmptyNetwork } from '../support/egress-lab.ts'

test('gVisor keeps the contract of a runtime', async () => {
  const tests = join(import.meta.dir, 'contract.isolated.ts')
  const summary = await inEmptyNetwork([process.execPath, 'test', '--timeout=120000', tests])
  expect(summary.join('\n')).toMatch(/^ *[1-9]\d* pass\n *0 fail/m)
}, 600_000)
