import { expect, test } from 'bun:test'
import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { inEmptyNetwork } from '../support/egress-lab.ts'

const files = readdirSync(import.meta.dir).filter((file) => file.endsWith('.isolated.ts'))

test.each(files)(
  '%s holds, against mocks in a network with no way out',
  async (file) => {
    const summary = await inEmptyNetwork([process.execPath, 'test', '--timeout=120000', join(import.meta.dir, file)])
    expect(summary.join('\n')).toMatch(/^ *[1-9]\d* pass\n *0 fail/m)
  },
  600_000,
)
