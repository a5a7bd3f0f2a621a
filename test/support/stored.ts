import { Database } from 'bun:sqlite'
import { createHash } from 'node:crypto'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { type Keys, openKeys } from '../../src/control/keyring.ts'
import type { State } from '../../src/control/lifecycle/machine.ts'
import type { Manifest } from '../../src/storage/manifest.ts'
import type { Server } from './server.ts'

const sha256 = (bytes: Buffer) => createHash('sha256').update(bytes).digest('hex')

export function databaseOf({ dataDir }: Pick<Server, 'dataDir'>): Database {
  const db = new Database(join(dataDir, 'control/berth.db'))
  db.run('PRAGMA busy_timeout = 5000')
  return db
}

export function keysOf(server: Pick<Server, 'dataDir'>): Keys {
  using db = databaseOf(server)
  const { key } = JSON.parse(readFileSync(join(server.dataDir, 'control/master-key.json'), 'utf8'))
  return openKeys(db.query("SELECT value FROM settings WHERE name = 'keys'").get().value, key)
}

export function stateOf(server: Pick<Server, 'dataDir'>, { sandboxId }: { sandboxId: string }): State {
  using db = databaseOf(server)
  return JSON.parse(db.query('SELECT state_json FROM sandboxes WHERE id = ?').get(sandboxId).state_json)
}

export function replaceInStates(server: Server, before: string, after: string): void {
  using db = databaseOf(server)
  db.run('UPDATE sandboxes SET state_json = replace(state_json, ?, ?)', [before, after])
}

/** As if another machine had written it: the manifest changes, and with it the digest that was published. */
export function republish(server: Server, snapshot: string, change: (manifest: Manifest) => object): void {
  const path = join(server.dataDir, 'snapshots', snapshot, 'manifest.json')
  const before = readFileSync(path)
  const after = Buffer.from(JSON.stringify(change(JSON.parse(before.toString()))))
  writeFileSync(path, after)
  replaceInStates(server, sha256(before), sha256(after))
}
