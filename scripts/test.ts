import { join } from 'node:path'
import { messageOf } from '../src/common/errors.ts'
import { setUpMachine } from '../test/support/machine-set-up.ts'

// Runs the tests named, or all. Those spend much of their time waiting, so two files run at once.

await setUpMachine().catch((error) => {
  console.error(`The tests run real sandboxes, and this machine cannot: ${messageOf(error)}`)
  process.exit(1)
})

const chosen = process.argv.slice(2)
const { exitCode } = Bun.spawnSync(
  [process.execPath, 'test', '--timeout=120000', ...(chosen.length ? chosen : ['--parallel=2', './test'])],
  {
    cwd: join(import.meta.dir, '..'),
    stdio: ['ignore', 'inherit', 'inherit'],
  },
)
process.exit(exitCode ?? 1)
