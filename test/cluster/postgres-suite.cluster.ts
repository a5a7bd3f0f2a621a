import { afterAll, expect, test } from 'bun:test'
import { join } from 'node:path'
import { run } from '../../src/common/run.ts'
import { useEmptyNetwork } from './support/direct.ts'
import { Postgres } from './support/postgres.ts'

// The same tests that `npm test` runs on SQLite: those that lean most on the store.

const FILES = [
  'protocol/sandboxes',
  'protocol/tenants',
  'protocol/scopes',
  'protocol/quotas',
  'lifecycle/races',
  'lifecycle/fork',
  'lifecycle/recover',
  'templates/builds',
  'templates/allowance',
]

await useEmptyNetwork()
const postgres = await Postgres.start()
afterAll(() => postgres.close())

test.each(FILES)('%s holds on PostgreSQL', async (file) => {
  const tests = [process.execPath, 'test', '--timeout=120000', join(import.meta.dir, '..', `${file}.test.ts`)]
  const summary = await run(['env', `BERTH_TEST_POSTGRES=${postgres.urlOf()}`, ...tests], console.log)
  expect(summary.join('\n')).toMatch(/^ *[1-9]\d* pass\n *0 fail/m)
})
