import type { z } from 'zod'
import { BerthError, type ErrorCode } from './errors.ts'

/** Checks outside data against a schema. The error names `what` it was and the first field at fault. */
export function parse<Schema extends z.ZodType>(
  schema: Schema,
  value: unknown,
  what: string,
  code: ErrorCode = 'invalid_argument',
): z.output<Schema> {
  const result = schema.safeParse(value)
  if (result.success) return result.data
  const [issue] = result.error.issues
  const field = issue?.path.length ? `${issue.path.join('.')}: ` : ''
  throw new BerthError(code, `invalid ${what}: ${field}${issue?.message}`.slice(0, 1000))
}

export function parseJson(bytes: Buffer, what: string, code: ErrorCode = 'invalid_argument'): unknown {
  try {
    return JSON.parse(bytes.toString())
  } catch {
    throw new BerthError(code, `${what} is not valid JSON`)
  }
}
