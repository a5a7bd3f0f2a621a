import { z } from 'zod'
import { KiB, limits } from '../../common/limits.ts'
import type { ApiContext } from '../api.ts'

// What several of E2B's requests have in common.

/** Python's client sends null for what it leaves out. */
export const optional = <T extends z.ZodType>(schema: T) => schema.nullish().transform((value) => value ?? undefined)
export const flag = (otherwise: boolean) => optional(z.boolean()).transform((value) => value ?? otherwise)

export const bounded = (schema: z.ZodType<Record<string, string>>, bytes: number) =>
  schema.refine((record) => Buffer.byteLength(JSON.stringify(record)) <= bytes, `is over ${bytes / KiB} KiB`)

export const Metadata = bounded(z.record(z.string(), z.string()), limits.sandboxMetadata)

/** A place in a list that is sorted by time and then ID. */
const Cursor = z
  .string()
  .regex(/^\d{1,15}-[a-z0-9_]+$/, 'is not a token from an earlier page')
  .transform((token) => ({ at: Number.parseInt(token, 10), id: token.slice(token.indexOf('-') + 1) }))
export const cursorOf = (at: number, id: string) => `${at}-${id}`

export const Page = z.object({
  limit: z.coerce.number().int().min(1).max(limits.listPage).default(100),
  nextToken: Cursor.optional(),
})

/** Asks for one more than a page, to learn whether there is a next. */
export function pageOf<T>(c: ApiContext, found: T[], limit: number, cursor: (item: T) => string): T[] {
  const last = found[limit - 1]
  if (last && found.length > limit) c.header('x-next-token', cursor(last))
  return found.slice(0, limit)
}
