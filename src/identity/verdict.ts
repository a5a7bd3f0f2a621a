import type { ExecutionIdentity } from './execution.ts'

export type Refusal = { verdict: 'RefreshRoute'; reason: RefreshReason } | { verdict: 'Deny'; reason: DenyReason }
export type Verdict = { verdict: 'Accept' } | Refusal

export const refreshReasons = [
  'no_record',
  'generation',
  'worker',
  'boot',
  'substrate',
  'pod',
  'activation',
  'fenced',
] as const
export const denyReasons = [
  'sandbox',
  'malformed',
  'unknown_key',
  'signature',
  'expired',
  'presenter',
  'purpose',
  'access',
  'port',
  'protocol',
  'bridge',
] as const
export type RefreshReason = (typeof refreshReasons)[number]
export type DenyReason = (typeof denyReasons)[number]

export const accept: Verdict = { verdict: 'Accept' }
export const refresh = (reason: RefreshReason): Refusal => ({ verdict: 'RefreshRoute', reason })
export const deny = (reason: DenyReason): Refusal => ({ verdict: 'Deny', reason })

/** The one comparator: may the execution that was reached serve a request selected for `selected`? */
export function compare(selected: ExecutionIdentity, reached: ExecutionIdentity | undefined): Verdict {
  if (!reached) return refresh('no_record')
  if (selected.sandbox !== reached.sandbox) return deny('sandbox')
  if (selected.generation !== reached.generation) return refresh('generation')
  if (selected.placement.worker !== reached.placement.worker) return refresh('worker')
  if (selected.placement.boot !== reached.placement.boot) return refresh('boot')
  if (selected.placement.substrate !== reached.placement.substrate) return refresh('substrate')
  if (selected.placement.podUid !== reached.placement.podUid) return refresh('pod')
  if (selected.activation !== reached.activation) return refresh('activation')
  return accept
}

export const isSameExecution = (a: ExecutionIdentity, b: ExecutionIdentity | undefined) => compare(a, b) === accept

/** A bridge or transport is not what the worker recorded. Nothing has been sent to it. */
export class Unverified extends Error {
  constructor(
    readonly refusal: Refusal,
    message: string,
  ) {
    super(message)
  }
}
