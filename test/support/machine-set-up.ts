import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { DataFolder } from '../../src/cli/data-folder.ts'
import { DEFAULT_BOOT_SECONDS, DEFAULT_CACHE_FOLDER, provision } from '../../src/cli/setup/provision.ts'
import { checkMachine, meet } from '../../src/cli/setup/requirements.ts'

/** Sets the machine up as `npm start` would, so that no test waits for that. With a `store`, it seeds that too. */
export async function setUpMachine(store?: string): Promise<void> {
  const data = new DataFolder(mkdtempSync(join(tmpdir(), 'berth-setup-')))
  try {
    await meet(await checkMachine(), console.log)
    const { BERTH_CACHE_DIR: cacheDir = DEFAULT_CACHE_FOLDER, BERTH_RUNSC: runsc } = process.env
    await provision(data, { cacheDir, runsc, store, runtime: 'gvisor', bootSeconds: DEFAULT_BOOT_SECONDS }, console.log)
  } finally {
    rmSync(data.root, { recursive: true })
  }
}
