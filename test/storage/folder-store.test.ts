import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { storeInFolder } from '../../src/storage/store.ts'
import { storeSuite } from './store-suite.ts'

const pathsIn = (folder: string) => readdirSync(folder).map((name) => join(folder, name))

storeSuite((scratch) => {
  const snapshots = scratch.folder()
  return {
    store: storeInFolder({ root: scratch.root, snapshots, artifacts: scratch.folder() }),
    async partsOf(id) {
      const manifest = join(snapshots, id, 'manifest.json')
      return {
        manifest,
        data: pathsIn(join(snapshots, id))
          .filter((path) => path !== manifest)
          .sort(),
      }
    },
    async damage(path, change) {
      const bytes = change(readFileSync(path))
      if (bytes) writeFileSync(path, bytes)
      else rmSync(path)
    },
    async usage() {
      const stats = pathsIn(snapshots)
        .flatMap(pathsIn)
        .map((path) => statSync(path))
      return { objects: stats.length, bytes: Math.round(stats.reduce((sum, { size, nlink }) => sum + size / nlink, 0)) }
    },
  }
})
