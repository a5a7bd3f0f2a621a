import { existsSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { DEFAULT_CACHE_FOLDER } from '../../../src/cli/setup/provision.ts'
import { run } from '../../../src/common/run.ts'

/** Beside the cache, which only root can enter, as some of these servers refuse to run as root. */
export const PROGRAMS_FOLDER = `${process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER}-test-programs`

/** Installs conda-forge's packages, once, and returns the folder that holds their programs. */
export async function fromCondaForge(...packages: [string, ...string[]]): Promise<string> {
  const prefix = join(PROGRAMS_FOLDER, packages.join('+').replaceAll(/[^\w.+]/g, '-'))
  if (!existsSync(join(prefix, 'complete'))) {
    if (!Bun.which('micromamba')) throw new Error(`micromamba must be on PATH, to install ${packages.join(', ')}`)
    console.log(`Installing from conda-forge: ${packages.join(', ')}`)
    await run(['micromamba', 'create', '--yes', '--quiet', '-p', prefix, '-c', 'conda-forge', ...packages])
    writeFileSync(join(prefix, 'complete'), '')
  }
  return join(prefix, 'bin')
}
