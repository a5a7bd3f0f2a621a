import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { DataFolder } from '../src/cli/data-folder.ts'
import { DEFAULT_BOOT_SECONDS, DEFAULT_CACHE_FOLDER, provision } from '../src/cli/setup/provision.ts'
import { checkMachine, meet } from '../src/cli/setup/requirements.ts'
import { messageOf } from '../src/common/errors.ts'

// Sets the machine up as `npm start` would, so that no test waits for that, and then runs the tests named, or all.

const data = new DataFolder(mkdtempSync(join(tmpdir(), 'berth-setup-')))
try {
  await meet(await checkMachine(), console.log)
  const { BERTH_CACHE_DIR: cacheDir = DEFAULT_CACHE_FOLDER, BERTH_RUNSC: runsc } = process.env
  await provision(data, { cacheDir, runsc, runtime: 'gvisor', bootSeconds: DEFAULT_BOOT_SECONDS }, console.log)
} catch (error) {
  console.error(`The tests run real sandboxes, and this machine cannot: ${messageOf(error)}`)
  process.exit(1)
} finally {
  rmSync(data.root, { recursive: true })
}

const chosen = process.argv.slice(2)
const { exitCode } = Bun.spawnSync(
  [process.execPath, 'test', '--timeout=120000', ...(chosen.length ? chosen : ['./test'])],
  {
    cwd: join(import.meta.dir, '..'),
    stdio: ['ignore', 'inherit', 'inherit'],
  },
)
process.exit(exitCode ?? 1)
