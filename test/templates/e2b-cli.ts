import { existsSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { DEFAULT_CACHE_FOLDER } from '../../src/cli/setup/provision.ts'
import { run } from '../../src/common/run.ts'

const VERSION = '2.19.0'
const FOLDER = join(process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER, `test-e2b-cli-${VERSION}`)

export const E2B_CLI = join(FOLDER, 'node_modules/@e2b/cli/dist/index.js')

/** Apart from the project's own packages, which every user installs. */
export async function installE2bCli(): Promise<void> {
  if (existsSync(join(FOLDER, 'done'))) return
  await run([
    'npm',
    'install',
    '--prefix',
    FOLDER,
    '--ignore-scripts',
    '--no-audit',
    `@e2b/cli@${VERSION}`,
    'e2b@2.62.1',
  ])
  writeFileSync(join(FOLDER, 'done'), '')
}
