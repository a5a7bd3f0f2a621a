/** Every error Berth reports, with its HTTP status and Connect code. */
export const errorCodes = {
  invalid_argument: { http: 400, connect: 'invalid_argument' },
  unauthenticated: { http: 401, connect: 'unauthenticated' },
  permission_denied: { http: 403, connect: 'permission_denied' },
  not_found: { http: 404, connect: 'not_found' },
  already_exists: { http: 409, connect: 'already_exists' },
  /** The sandbox or process is not in a state that allows this. */
  wrong_state: { http: 412, connect: 'failed_precondition' },
  too_large: { http: 413, connect: 'invalid_argument' },
  unsupported_media: { http: 415, connect: 'unimplemented' },
  /** A snapshot is damaged, or cannot be restored on this machine. */
  snapshot_unusable: { http: 422, connect: 'failed_precondition' },
  limit_reached: { http: 429, connect: 'resource_exhausted' },
  quota_exceeded: { http: 429, connect: 'resource_exhausted' },
  rate_limited: { http: 429, connect: 'resource_exhausted' },
  internal: { http: 500, connect: 'internal' },
  /** A peer broke the wire protocol. */
  protocol: { http: 500, connect: 'internal' },
  /** A hop answered `Deny`. */
  denied: { http: 500, connect: 'permission_denied' },
  /** The operation may or may not have run, and will not be run again. */
  outcome_unknown: { http: 500, connect: 'aborted' },
  unimplemented: { http: 501, connect: 'unimplemented' },
  /** E2B's clients look for "was not found" in the message. */
  sandbox_gone: { http: 502, connect: 'unavailable' },
  /** E2B's clients look for "port is not open" in the message. */
  port_closed: { http: 502, connect: 'unavailable' },
  /** A server behind a port, or outside, failed. */
  bad_gateway: { http: 502, connect: 'unavailable' },
  unavailable: { http: 503, connect: 'unavailable' },
  /** The template is not there yet. */
  being_built: { http: 503, connect: 'unavailable' },
  /** A call between Berth's processes got no answer, so it may still take effect. */
  no_answer: { http: 503, connect: 'unavailable' },
  deadline_exceeded: { http: 504, connect: 'deadline_exceeded' },
  disk_full: { http: 507, connect: 'failed_precondition' },
} as const

export type ErrorCode = keyof typeof errorCodes

export class BerthError extends Error {
  constructor(
    readonly code: ErrorCode,
    message: string,
  ) {
    super(message)
  }

  toJSON() {
    return { code: this.code, message: this.message }
  }
}

/**
 * For the errors that waiting may cure. E2B's clients try again only if the wait ends within their timeout. A build's
 * is what `limits.firstUse` leaves of the default, so that they report the error instead of timing out in a retry.
 */
export function retryHeaders({ code }: BerthError): Record<string, string> {
  if (code === 'being_built') return { 'retry-after': '10' }
  return errorCodes[code].http === 503 || code === 'rate_limited' ? { 'retry-after': '1' } : {}
}

/** Something that Berth depends on is out of reach. That is no answer, and whoever can wait should. */
export class Outage extends BerthError {
  constructor(message: string) {
    super('unavailable', message)
  }
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error))

export const toBerthError = (error: unknown): BerthError =>
  error instanceof BerthError ? error : new BerthError('internal', messageOf(error))

/** Matches Berth's codes and errno names alike. */
export const hasCode = (error: unknown, ...codes: string[]): boolean =>
  error instanceof Error && 'code' in error && codes.includes(String(error.code))

/** Rebuilds an error that another process sent. The sender may be hostile. */
export function reviveError(value: unknown): BerthError {
  const { code, message } = Object(value) as Record<string, unknown>
  return typeof code === 'string' && Object.hasOwn(errorCodes, code) && typeof message === 'string'
    ? new BerthError(code as ErrorCode, message.slice(0, 8192))
    : new BerthError('protocol', 'the peer sent a malformed error')
}

/** A guest cannot claim to speak for the hops that lead to it. */
export function reviveGuestError(value: unknown): BerthError {
  const error = reviveError(value)
  const isAboutThePath = hasCode(error, 'denied', 'sandbox_gone', 'unavailable', 'no_answer', 'snapshot_unusable')
  return isAboutThePath ? new BerthError('protocol', `the sandbox's agent claimed: ${error.message}`) : error
}

export const sandboxGone = (id: string, why: string) =>
  new BerthError('sandbox_gone', `sandbox ${id} was not found: ${why}`)
