import { z } from 'zod'
import { KiB, limits, SECOND } from '../../common/limits.ts'
import { DEFAULT_LIFE } from '../../control/lifecycle/driver.ts'
import { notBuilt } from '../api.ts'
import { bounded, flag, Metadata, optional, Page } from './fields.ts'
import { NetworkConfig } from './network-options.ts'

// The shapes of E2B's REST requests. Unknown fields are refused: an option must never be silently ignored.

const LONGEST_VARIABLE = 128 * KiB
/** Each pair is a subquery, and databases bound those. */
const FILTER_PAIRS = 100

const seconds = z
  .int()
  .min(0)
  .max(limits.sandboxLifetime / SECOND)
  .transform((value) => value * SECOND)
const life = optional(seconds).transform((value) => value ?? DEFAULT_LIFE)

export const withoutNul = z.string().refine((text) => !text.includes('\0'), 'must not hold a NUL byte')
export const VariableName = z.string().regex(/^[^=\0]+$/, 'is not a valid variable name')
export const Variables = z
  .record(VariableName, withoutNul)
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
const sizes = unbuilt('changing the size of a sandbox that exists')

export const Size = { cpuCount: optional(z.int().min(1)), memoryMB: optional(z.int().min(256)) }
export const Name = z.string().regex(/^[\w.-]{1,128}$/, 'use up to 128 letters, digits, dots, hyphens and underscores')

export const NewSandbox = z.strictObject({
  templateID: z.string().min(1),
  timeout: life,
  metadata: optional(Metadata),
  envVars: optional(bounded(Variables, limits.sandboxEnvironment)),
  autoPause: flag(false),
  autoPauseMemory: flag(true),
  autoResume: optional(z.strictObject({ enabled: z.boolean() })),
  /** Every sandbox is secure, which satisfies those who do not ask for it too. */
  secure: optional(z.boolean()),
  allow_internet_access: optional(z.boolean()),
  /** The client starts its MCP gateway itself, and reports it if the template has none. */
  mcp: z.unknown().optional(),
  network: optional(NetworkConfig),
  iam: unbuilt('IAM tokens'),
  ...Size,
  diskSizeMB: optional(z.int().min(16)),
  pausedRetentionSeconds: unbuilt('paused retention'),
  volumeMounts: optional(z.array(unbuilt('volumes'))),
})

export const Connect = z.strictObject({ timeout: life, memory: flag(true), cpuCount: sizes, memoryMB: sizes })
export const SetTimeout = z.strictObject({ timeout: seconds })
export const Pause = z.strictObject({ memory: flag(true), requireHealthyGuest: unbuilt('a strict pause') })
export const Fork = z.strictObject({
  timeout: life,
  count: optional(z.int().min(1).max(limits.forks)).transform((value) => value ?? 1),
})
export const NewSnapshot = z.strictObject({
  name: optional(Name),
  memory: flag(true),
})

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
  ...Page.shape,
  metadata: MetadataFilter.refine(
    (pairs) => Object.keys(pairs).length <= FILTER_PAIRS,
    `has over ${FILTER_PAIRS} pairs`,
  ).default({}),
  state: z.array(z.enum(['running', 'paused'])),
  startedAfter: z.iso.datetime({ offset: true }).transform(Date.parse).optional(),
  template: z.string().optional(),
  order: z.enum(['asc', 'desc']).default('desc'),
})
export const ListSnapshots = z.object({ ...Page.shape, sandboxID: z.string().optional(), name: z.string().optional() })

const unixTime = z.coerce.number().int().min(0)
export const MetricsRange = z.object({ start: unixTime.default(0), end: unixTime.default(Number.MAX_SAFE_INTEGER) })
