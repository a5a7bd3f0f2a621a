import { renameSync, writeFileSync } from 'node:fs'
import { realpath, rm } from 'node:fs/promises'
import { join } from 'node:path'
import type { CgroupLocation } from '../../linux/cgroup.ts'
import { type ProcessIdentity, processChange } from '../../linux/process-identity.ts'
import { SIGKILL, signal } from '../../linux/spawn.ts'
import type { Site } from '../../runtimes/runtime.ts'
import { readIfPresent } from '../../storage/durable-files.ts'
import type { Pins } from '../../storage/manifest.ts'
import type { Resources } from '../../wire/cluster-calls.ts'
import { SandboxCgroups } from './sandbox-cgroups.ts'
import type { Processes } from './verification.ts'

const FACTS_FILE = 'guest.json'

export function killProcess(recorded: ProcessIdentity): void {
  if (!processChange(recorded)) signal(recorded.pid, SIGKILL)
}

/** What a later worker process needs in order to adopt a guest. */
export interface GuestFacts {
  site: Site
  resources: Resources
  pins: Pins
  /** A virtual machine has a bridge only while it has a transport. */
  processes: Pick<Processes, 'runtime'> & Partial<Processes>
}

/** The cgroup is noted before it exists, so that whatever a crash leaves can be found. */
export type Note = { cgroup: CgroupLocation; guest?: GuestFacts }

export function writeNote(folder: string, note: Note): void {
  const path = join(folder, FACTS_FILE)
  writeFileSync(`${path}.new`, JSON.stringify(note))
  renameSync(`${path}.new`, path)
}

export async function readNote(folder: string): Promise<Note | undefined> {
  const text = await readIfPresent(join(folder, FACTS_FILE))
  // A power cut can leave it empty, and leaves nothing else to find.
  return text?.length ? JSON.parse(text.toString()) : undefined
}

/** Given a link, it removes that too. Returns the folder's real path. */
export async function removeGuestFolder(path: string): Promise<string> {
  const folder = await realpath(path).catch(() => path)
  const note = await readNote(folder)
  if (note) await new SandboxCgroups(note.cgroup).destroy()
  for (const each of new Set([folder, path])) await rm(each, { recursive: true, force: true, maxRetries: 3 })
  return folder
}
