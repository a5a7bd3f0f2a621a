import { readFileSync, rmSync, writeFileSync } from 'node:fs'
import type { Environment } from '../wire/operations.ts'

/** What a process that was restored from a template's snapshot has not been told about the sandbox it now runs in. */
export interface Self {
  history: string
  env: Environment
}

/** In memory, so that it is in no saved disk and a full disk does not hinder it. */
const FILE = '/dev/.berth-self'

export function publishSelf(self: Self): void {
  try {
    rmSync(FILE, { force: true })
    writeFileSync(FILE, JSON.stringify(self), { mode: 0o600 })
  } catch {
    // Root can put anything there. Readers then fail, and the sandbox must still start.
  }
}

export const readSelf = (): Self => JSON.parse(readFileSync(FILE, 'utf8'))
