import { z } from 'zod'
import { errorCodes } from '../../common/errors.ts'
import { keyScopes } from '../../control/api-keys.ts'
import { workerStates } from '../../control/fleet-gauges.ts'
import { WorkerId } from '../../identity/execution.ts'
import { denyReasons, refreshReasons } from '../../identity/verdict.ts'

// What Berth's own routes take and answer. An `id` names the shape in the OpenAPI document.

const time = z.iso.datetime()
const count = z.int().nonnegative()

export const Failure = z
  .object({
    code: z.int().describe('The HTTP status.'),
    message: z.string(),
    reason: z.enum(Object.keys(errorCodes) as (keyof typeof errorCodes)[]),
  })
  .meta({ id: 'Failure' })

const phases = ['starting', 'activating', 'running', 'saving', 'paused', 'lost', 'ended'] as const
const state = z.enum([...phases, 'unreachable']).describe("`unreachable` once its worker's lease has lapsed.")

export const Execution = z
  .object({
    generation: count,
    worker: z.string(),
    substrate: z.string(),
    runtime: z.string().optional(),
    activation: count,
    podUid: z.string().optional(),
    state,
  })
  .meta({ id: 'Execution' })

export const Sandbox = z
  .object({
    id: z.string(),
    template: z.string().describe('Its name, or its ID if it had none.'),
    state,
    reason: z.string().optional().describe('Why it was lost, or ended.'),
    execution: Execution.optional().describe('Absent unless it is on a worker.'),
    cpus: z.number(),
    memoryMiB: count,
    diskMiB: count,
    metadata: z.record(z.string(), z.string()),
    hasPrivatePorts: z.boolean(),
    startedAt: time,
    endsAt: time.describe('When its timeout comes, if it is running.'),
  })
  .meta({ id: 'Sandbox' })
export type Sandbox = z.infer<typeof Sandbox>

export const Access = z.object({
  accessToken: z.string().describe("For `X-Access-Token`, on E2B's calls to the sandbox."),
  trafficToken: z.string().optional().describe('For `E2b-Traffic-Access-Token`, if any of its ports is private.'),
  portOrigin: z.string().describe("Where its ports are served, with `PORT` in place of a port's number."),
})

const place = { generation: count, activation: count, worker: z.string() }
const repeated = { at: time, count: count.describe('Equal events that came close together are one, counted.') }

export const Event = z
  .union([
    z.looseObject({ at: time, kind: z.enum(phases), ...place, reason: z.string().optional() }),
    z.object({
      ...repeated,
      kind: z.literal('refusal'),
      verdict: z.enum(['RefreshRoute', 'Deny']),
      reason: z.enum([...refreshReasons, ...denyReasons]),
      ...place,
    }),
    z.object({ ...repeated, kind: z.literal('repair'), from: z.object(place), to: z.object(place) }),
    z.object({
      ...repeated,
      kind: z.literal('egress'),
      verdict: z.enum(['allowed', 'denied', 'injected']),
      target: z.string(),
      reason: z.string().optional(),
    }),
    z.object({ ...repeated, kind: z.literal('out_of_memory'), message: z.string() }),
    z.object({ ...repeated, kind: z.literal('start_failed'), message: z.string() }),
  ])
  .meta({ id: 'Event' })
export type Event = z.infer<typeof Event>

export const Move = z.strictObject({ worker: WorkerId.optional().describe('By default, another worker.') })
export const Recover = z.strictObject({
  snapshot: z.string().optional().describe('By default, the one that it last resumed from.'),
})

export const Worker = z
  .object({
    id: z.string(),
    runtime: z.string(),
    substrate: z.string(),
    address: z.string(),
    state: z.enum(workerStates),
    boot: count,
    sandboxes: count,
    slots: count,
    leaseEndsAt: time,
  })
  .meta({ id: 'Worker' })
export type Worker = z.infer<typeof Worker>

export const SigningKeys = z
  .object({
    stage: z.enum(['settled', 'publishing', 'retiring']),
    version: count,
    signing: z.string().optional(),
    published: z.array(z.string()),
  })
  .meta({ id: 'SigningKeys' })

export const TenantName = z
  .string()
  .regex(/^[a-z0-9][a-z0-9-]{0,62}$/, 'use up to 63 lower-case letters, digits and hyphens')

export const NewKey = z.strictObject({
  tenant: TenantName,
  name: z
    .string()
    .refine((name) => /^[^\p{Cc}\p{Cs}]{1,128}$/u.test(name), 'use 1 to 128 characters, and no control characters')
    .optional(),
  scopes: z
    .array(z.enum(keyScopes))
    .min(1)
    .default(['sandboxes', 'secrets'])
    .transform((asked) => keyScopes.filter((scope) => asked.includes(scope))),
  expiresAt: z.iso.datetime({ offset: true }).transform(Date.parse).optional(),
})

export const Key = z
  .object({
    id: z.string(),
    tenant: z.string(),
    name: z.string().nullable(),
    scopes: z.array(z.enum(keyScopes)).readonly(),
    createdAt: time,
    expiresAt: time.nullable(),
  })
  .meta({ id: 'Key' })

const quota = (least: number) => z.int32().min(least).nullable()
export const Quotas = z.strictObject({
  runningSandboxes: quota(0),
  sandboxes: quota(0),
  snapshots: quota(0),
  requestsPerSecond: quota(1),
})

export const Tenant = z
  .object({
    id: z.string(),
    quotas: Quotas,
    usage: z.object({ runningSandboxes: count, sandboxes: count, snapshots: count }),
  })
  .meta({ id: 'Tenant' })

export const Uploaded = z.object({ size: count, sha256: z.string() })
