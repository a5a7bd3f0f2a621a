import { z } from 'zod'
import type { ErrorCode } from '../../common/errors.ts'
import { limits } from '../../common/limits.ts'
import type { ProcessExit } from '../../wire/guest-messages.ts'
import { Variables, withoutNul } from '../e2b/requests.ts'

// The text messages of a process's WebSocket. docs/api.md has the whole protocol.

const dimension = z.int().min(0).max(0xffff)
const size = { cols: dimension, rows: dimension }

export const Opening = z.discriminatedUnion('type', [
  z.strictObject({
    type: z.literal('start'),
    key: z.string(),
    command: z.tuple([withoutNul.min(1)], withoutNul),
    env: Variables.default({}),
    cwd: withoutNul.optional(),
    user: z.string().optional(),
    terminal: z.strictObject(size).optional(),
    timeoutMs: z.int().min(1).max(limits.sandboxLifetime).optional(),
  }),
  z.strictObject({ type: z.literal('attach'), key: z.string(), pid: z.uint32(), terminal: z.boolean() }),
])

export const FromClient = z.discriminatedUnion('type', [
  z.strictObject({ type: z.literal('ack'), bytes: z.int().min(1) }),
  z.strictObject({ type: z.literal('eof') }),
  z.strictObject({ type: z.literal('resize'), ...size }),
  z.strictObject({ type: z.literal('signal'), signal: z.int().min(1).max(64) }),
])
export type FromClient = z.infer<typeof FromClient>
export type Opening = z.input<typeof Opening>

export type FromServer =
  | { type: 'started'; pid: number }
  | { type: 'ack'; bytes: number }
  | ({ type: 'exit' } & ProcessExit)
  | { type: 'error'; message: string; reason: ErrorCode }
