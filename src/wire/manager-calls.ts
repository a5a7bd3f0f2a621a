import { z } from 'zod'
import { Injection } from './cluster-calls.ts'
import type { Service } from './contract.ts'
import { toHostName } from './egress.ts'

const text = z.string().transform((value) => value.slice(0, 300))
const hostName = z.string().refine((name) => toHostName(name) === name)

/** A bridge's calls to its manager. The bridge imports only their type. */
export const managerCalls = {
  /** The agent broke the protocol. */
  violation: { request: text, reply: z.void() },
  resolve: { request: hostName, reply: z.array(z.string()) },
  injection: { request: hostName, reply: Injection },
  /** The CAs that upstream servers are checked against. */
  trustedRoots: { request: z.void(), reply: z.array(z.string()) },
  decided: {
    request: z.object({ verdict: z.enum(['allowed', 'denied', 'injected']), target: text, reason: text.optional() }),
    reply: z.void(),
  },
}
export type ManagerCalls = Service<typeof managerCalls>

/** Its target is a name that was looked up, or `host:port`. */
export type EgressDecision = Parameters<ManagerCalls['decided']>[0]
