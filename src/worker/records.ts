import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { z } from 'zod'
import { ExecutionIdentity, SandboxId } from '../identity/execution.ts'
import { Launch } from '../wire/cluster-calls.ts'

/** What a worker knows of one sandbox. Admission compares capabilities with this and nothing else. */
export const RuntimeRecord = z.object({
  sandbox: SandboxId,
  /** The highest generation heard of. It never goes back. */
  generation: z.int(),
  /** When that generation was retired, if it has been. */
  retiredAt: z.number().optional(),
  resident: z
    .object({
      launch: Launch,
      identity: ExecutionIdentity.optional(),
      /** No activation up to this one may serve again. */
      fencedThrough: z.int(),
      lastSnapshot: z.string().optional(),
    })
    .optional(),
})
export type RuntimeRecord = z.infer<typeof RuntimeRecord>

export interface RecordStore {
  load(): RuntimeRecord[]
  /** Once this returns, the record survives the worker. */
  put(record: RuntimeRecord): void
  remove(sandbox: SandboxId): void
}

/**
 * A file for each sandbox. They are not synced: only a crash of the machine could lose a write, and that also ends
 * every guest and the boot that all capabilities name.
 */
export class RecordFolder implements RecordStore {
  constructor(private readonly folder: string) {
    mkdirSync(folder, { recursive: true })
  }

  load(): RuntimeRecord[] {
    return readdirSync(this.folder).flatMap((name) => {
      const path = join(this.folder, name)
      try {
        if (name.endsWith('.json')) return RuntimeRecord.parse(JSON.parse(readFileSync(path, 'utf8')))
      } catch (error) {
        if (!(error instanceof SyntaxError)) throw error
      }
      rmSync(path)
      return []
    })
  }

  put(record: RuntimeRecord): void {
    const path = join(this.folder, `${record.sandbox}.json`)
    writeFileSync(`${path}.new`, JSON.stringify(record))
    renameSync(`${path}.new`, path)
  }

  remove(sandbox: SandboxId): void {
    rmSync(join(this.folder, `${sandbox}.json`), { force: true })
  }
}
