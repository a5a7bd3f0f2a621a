import { z } from 'zod'
import { SECOND } from '../common/limits.ts'
import { EdgeIdentity, ExecutionIdentity } from './execution.ts'
import { accesses, protocols, purposes, type Scope } from './scope.ts'
import { accept, deny, type Verdict } from './verdict.ts'

export const CAPABILITY_LIFETIME = 120 * SECOND
export const CLOCK_SKEW = 15 * SECOND
const PREFIX = 'berthcap1'
const SHAPE = new RegExp(`^(${PREFIX}\\.([\\w-]{1,2000}))\\.([\\w-]{85}[AQgw])$`)

export const Capability = z.strictObject({
  key: z.string().max(64),
  execution: ExecutionIdentity,
  /** The only edge that may present it. */
  edge: EdgeIdentity,
  purpose: z.enum(purposes),
  access: z.enum(accesses),
  port: z.int().min(1).max(0xffff).optional(),
  protocol: z.enum(protocols).optional(),
  expires: z.int().nonnegative(),
})
export type Capability = z.infer<typeof Capability>

/** `berthcap1.<claims>.<signature>`, both in base64url. The signature covers all that precedes its dot. */
export function encodeCapability(capability: Capability, sign: (message: Buffer) => Buffer): string {
  const signed = `${PREFIX}.${Buffer.from(JSON.stringify(capability)).toString('base64url')}`
  return `${signed}.${sign(Buffer.from(signed)).toString('base64url')}`
}

/** Takes a token apart without checking its signature. */
export function decodeCapability(token: string) {
  const [, signed, claims, signature] = SHAPE.exec(token) ?? []
  if (!signed || !claims || !signature) return undefined
  try {
    return {
      capability: Capability.parse(JSON.parse(Buffer.from(claims, 'base64url').toString())),
      signed: Buffer.from(signed),
      signature: Buffer.from(signature, 'base64url'),
    }
  } catch {
    return undefined
  }
}

export const hasExpired = (capability: Capability, now: number) => now > capability.expires + CLOCK_SKEW

/** The checks that a verified capability passes on every use, apart from its execution. */
export function checkUse(capability: Capability, presenter: EdgeIdentity, needed: Scope, now: number): Verdict {
  if (hasExpired(capability, now)) return deny('expired')
  if (capability.edge.name !== presenter.name || capability.edge.boot !== presenter.boot) return deny('presenter')
  if (capability.purpose !== needed.purpose) return deny('purpose')
  if (needed.access === 'write' && capability.access !== 'write') return deny('access')
  if (needed.port !== undefined && capability.port !== needed.port) return deny('port')
  if (needed.protocol !== undefined && capability.protocol !== needed.protocol) return deny('protocol')
  return accept
}
