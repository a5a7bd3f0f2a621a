import { expect, test } from 'bun:test'
import { join } from 'node:path'
import { inEmptyNetwork } from '../support/egress-lab.ts'
import { fetchPythonPackages } from '../support/interpreter-lab.ts'

test('the code interpreter works, built from a mock index in a network with no way out', async () => {
  await fetchPythonPackages()
  const file = join(import.meta.dir, 'interpreter.isolated.ts')
  const summary = await inEmptyNetwork([process.execPath, 'test', '--timeout=120000', file])
  expect(summary.join('\n')).toMatch(/^ *[1-9]\d* pass\n *0 fail/m)
}, 1_800_000)
