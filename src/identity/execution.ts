import { z } from 'zod'

const name = z.string().regex(/^[a-z0-9][a-z0-9-]{0,62}$/)
const counter = z.int().positive()

export const SandboxId = name.brand<'SandboxId'>()
export type SandboxId = z.infer<typeof SandboxId>

export const WorkerId = name.brand<'WorkerId'>()
export type WorkerId = z.infer<typeof WorkerId>

/** Where an execution runs. `boot` rises with every start of the worker process. */
export const Placement = z.strictObject({
  worker: WorkerId,
  boot: counter,
  substrate: z.enum(['direct', 'kubernetes']),
  podUid: name.optional(),
})
export type Placement = z.infer<typeof Placement>

export const substrateOf = (podUid: string | undefined): Placement['substrate'] => (podUid ? 'kubernetes' : 'direct')

/**
 * One execution of a sandbox. The generation rises with every new runtime process; the activation rises each
 * time that process is verified and opened to traffic. The control plane issues both.
 */
export const ExecutionIdentity = z.strictObject({
  sandbox: SandboxId,
  generation: counter,
  placement: Placement,
  activation: counter,
})
export type ExecutionIdentity = z.infer<typeof ExecutionIdentity>

/** One run of an edge process. */
export const EdgeIdentity = z.strictObject({ name, boot: counter })
export type EdgeIdentity = z.infer<typeof EdgeIdentity>
