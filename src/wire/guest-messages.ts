import { z } from 'zod'

// What the agent says on streams. The agent imports only the types; the edge checks every message it reads.

const count = z.int().nonnegative()
const strings = z.record(z.string(), z.string())

export const Entry = z.object({
  path: z.string(),
  /** For a symbolic link, the type of its target. */
  type: z.enum(['file', 'directory', 'other']),
  size: count,
  /** `st_mode`, of the link itself if it is one. */
  mode: count,
  targetMode: count.optional(),
  owner: z.string(),
  group: z.string(),
  modified: z.number(),
  target: z.string().optional(),
  metadata: strings.optional(),
})
export type Entry = z.infer<typeof Entry>

/** Precedes a file's bytes. `size` is absent for a file, as under /proc, that does not know its own. */
export const FileHead = z.object({
  size: count.optional(),
  modified: z.number(),
  range: z.object({ start: count, end: count }).optional(),
})
export type FileHead = z.infer<typeof FileHead>

export const WrittenFile = z.object({ path: z.string() })
export type WrittenFile = z.infer<typeof WrittenFile>

export const FileEvent = z.object({
  name: z.string(),
  type: z.enum(['create', 'write', 'remove', 'rename', 'chmod']),
  entry: Entry.optional(),
})
export type FileEvent = z.infer<typeof FileEvent>

export const WatcherCreated = z.object({ id: z.string().max(64) })

export const ProcessStarted = z.object({ pid: z.uint32() })

export const ProcessInfo = z.object({
  pid: z.uint32(),
  tag: z.string().optional(),
  command: z.object({ cmd: z.string(), args: z.array(z.string()), envs: strings, cwd: z.string().optional() }),
})
export type ProcessInfo = z.infer<typeof ProcessInfo>

export const ProcessExit = z.union([
  z.object({ code: z.int().min(0).max(255) }),
  z.object({ signal: z.int().min(1).max(127), cause: z.string().max(1000).optional(), timedOut: z.boolean() }),
])
export type ProcessExit = z.infer<typeof ProcessExit>
