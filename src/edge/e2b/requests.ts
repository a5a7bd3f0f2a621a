import { z } from 'zod'
import { KiB, limits, SECOND } from '../../common/limits.ts'
import { DEFAULT_LIFE } from '../../control/lifecycle/driver.ts'
import { notBuilt } from '../api.ts'

// The shapes of E2B's REST requests. Unknown fields are refused: an option must never be silently ignored.

const LONGEST_VARIABLE = 128 * KiB
/** Each pair is a subquery, and databases bound those. */
const FILTER_PAIRS = 100

/** Python's client sends null for what it leaves out. */
const optional = <T extends z.ZodType>(schema: T) => schema.nullish().transform((value) => value ?? undefined)
const flag = (otherwise: boolean) => optional(z.boolean()).transform((value) => value ?? otherwise)

const seconds = z
  .int()
  .min(0)
  .max(limits.sandboxLifetime / SECOND)
  .transform((value) => value * SECOND)
const life = optional(seconds).transform((value) => value ?? DEFAULT_LIFE)

export const withoutNul = z.string().refine((text) => !text.includes('\0'), 'must not hold a NUL byte')
export const Variables = z
  .record(z.string().regex(/^[^=\0]+$/, 'is not a valid variable name'), withoutNul)
  .refine(
    (variables) => Object.entries(variables).every((pair) => Buffer.byteLength(pair.join('=')) < LONGEST_VARIABLE),
    `Linux allows a variable ${LONGEST_VARIABLE / KiB} KiB; put it in a file`,
  )

/** An option that E2B has and Berth does not. It can only be left off. */
const unbuilt = (feature: string) =>
  z
    .unknown()
    .refine((value) => {
      if (value) throw notBuilt(feature)
      return true
    })
    .optional()
const sizes = unbuilt('cpuCount or memoryMB for one sandbox: it has the size of its template')

const bounded = (schema: z.ZodType<Record<string, string>>, bytes: number) =>
  optional(schema.refine((record) => Buffer.byteLength(JSON.stringify(record)) <= bytes, `is over ${bytes / KiB} KiB`))

export const NewSandbox = z.strictObject({
  templateID: z.string().min(1),
  timeout: life,
  metadata: bounded(z.record(z.string(), z.string()), limits.sandboxMetadata),
  envVars: bounded(Variables, limits.sandboxEnvironment),
  autoPause: flag(false),
  autoPauseMemory: flag(true),
  autoResume: optional(z.strictObject({ enabled: z.boolean() })),
  /** Every sandbox is secure, which satisfies those who do not ask for it too. */
  secure: optional(z.boolean()),
  /** Older clients send true unasked. Sandboxes have no network, and `info` says so. */
  allow_internet_access: optional(z.boolean()),
  /** The client starts its MCP gateway itself, and reports it if the template has none. */
  mcp: z.unknown().optional(),
  network: optional(z.record(z.string(), z.unknown())),
  iam: unbuilt('IAM tokens'),
  cpuCount: sizes,
  memoryMB: sizes,
  pausedRetentionSeconds: unbuilt('paused retention'),
  volumeMounts: optional(z.array(z.unknown())),
})

export function refuseUnbuiltOptions({ network, volumeMounts }: z.infer<typeof NewSandbox>): void {
  if (volumeMounts?.length) throw notBuilt('volumes')
  const [option] = Object.keys(network ?? {})
  if (option) throw notBuilt(`network options (${option}): sandboxes have no network`)
}

export const Connect = z.strictObject({ timeout: life, memory: flag(true), cpuCount: sizes, memoryMB: sizes })
export const SetTimeout = z.strictObject({ timeout: seconds })
export const Pause = z.strictObject({ memory: flag(true), requireHealthyGuest: unbuilt('a strict pause') })
export const Fork = z.strictObject({
  timeout: life,
  count: optional(z.int().min(1).max(limits.forks)).transform((value) => value ?? 1),
})
export const NewSnapshot = z.strictObject({
  name: optional(z.string().regex(/^[\w.-]{1,128}$/, 'use up to 128 letters, digits, dots, hyphens and underscores')),
  memory: flag(true),
})

/** A place in a list that is sorted by time and then ID. */
const Cursor = z
  .string()
  .regex(/^\d{1,15}-[a-z0-9]+$/, 'is not a token from an earlier page')
  .transform((token) => ({ at: Number.parseInt(token, 10), id: token.slice(token.indexOf('-') + 1) }))
export const cursorOf = (at: number, id: string) => `${at}-${id}`

const page = { limit: z.coerce.number().int().min(1).max(limits.listPage).default(100), nextToken: Cursor.optional() }

/** The client encodes each key and value, then the pairs as a query, and then that as a parameter. */
const MetadataFilter = z.string().transform((text, context) => {
  try {
    return Object.fromEntries([...new URLSearchParams(text)].map((pair) => pair.map(decodeURIComponent)))
  } catch {
    context.addIssue('is not correctly percent-encoded')
    return z.NEVER
  }
})

export const ListSandboxes = z.object({
  ...page,
  metadata: MetadataFilter.refine(
    (pairs) => Object.keys(pairs).length <= FILTER_PAIRS,
    `has over ${FILTER_PAIRS} pairs`,
  ).default({}),
  state: z.array(z.enum(['running', 'paused'])),
  startedAfter: z.iso.datetime({ offset: true }).transform(Date.parse).optional(),
  template: z.string().optional(),
  order: z.enum(['asc', 'desc']).default('desc'),
})
export const ListSnapshots = z.object({ ...page, sandboxID: z.string().optional(), name: z.string().optional() })

const unixTime = z.coerce.number().int().min(0)
export const MetricsRange = z.object({ start: unixTime.default(0), end: unixTime.default(Number.MAX_SAFE_INTEGER) })
