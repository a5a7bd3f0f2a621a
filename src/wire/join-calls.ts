import { createHash, createHmac } from 'node:crypto'
import { z } from 'zod'
import { Placement, WorkerId } from '../identity/execution.ts'
import type { Service } from './contract.ts'

// All that a worker with no certificate can ask. It has no CA either, so the control plane goes first, and proves
// that the certificate on this very connection is the cluster's. Only then does the worker show its own token.

/** Lets its holder recognise the control plane, and not join it. */
export const trustKeyOf = (joinToken: string) => createHash('sha256').update(`berth trust ${joinToken}`).digest('hex')

export const joinProof = (trustKey: string, nonce: string, certificate: Uint8Array) =>
  createHmac('sha256', trustKey).update(`${nonce} `).update(certificate).digest('hex')

const Credential = z.object({ kind: z.enum(['join', 'pod']), token: z.string().max(16_384) })
export type Credential = z.infer<typeof Credential>

export const Membership = z.object({
  ca: z.string(),
  cert: z.string(),
  lifeMs: z.number(),
  cluster: z.string(),
  podUid: Placement.shape.podUid,
  /** Of the last worker under this name, or 0. */
  lastBoot: z.int(),
})
export type Membership = z.infer<typeof Membership>

export const joinCalls = {
  prove: { request: z.object({ nonce: z.hex().length(64) }), reply: z.object({ proof: z.string() }) },
  join: {
    request: z.object({ worker: WorkerId, credential: Credential, publicKey: z.base64().max(2000) }),
    reply: Membership,
  },
}
export type JoinService = Service<typeof joinCalls>
