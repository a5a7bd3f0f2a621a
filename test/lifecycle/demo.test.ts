import { expect, test } from 'bun:test'
import { join } from 'node:path'
import { run } from '../../src/common/run.ts'

test('the demo tells the story of executions 7 and 8, and all that it says holds', async () => {
  const lines: string[] = []
  await run([process.execPath, join(import.meta.dir, '../../demo/main.ts')], (line) => lines.push(line))
  expect(lines.join('\n')).toMatch(/No number is missing.*RefreshRoute \(generation\).*repair.*Deny \(sandbox\)/s)
})
