import { randomUUID } from 'node:crypto'
import type { IncomingMessage } from 'node:http'
import type { ErrorCode } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import type { Meter } from '../common/meter.ts'
import { asRequestId, REQUEST_ID_HEADER } from '../common/request-id.ts'

/** All that is logged about a request. Its URL, headers, body and error message never are: they hold users' data. */
interface RequestNote {
  readonly requestId: string
  /** One of a fixed set of names. */
  route: string
  tenant?: string
  keyId?: string
  sandbox?: string
  reason?: ErrorCode
}

const NOTE = Symbol('note')

/** The same object each time, for whoever learns something about the request to fill in. */
export function noteOn(request: IncomingMessage & { [NOTE]?: RequestNote }): RequestNote {
  request[NOTE] ??= { requestId: asRequestId(request.headers[REQUEST_ID_HEADER]) ?? randomUUID(), route: 'other' }
  return request[NOTE]
}

/** The status of a request whose client left before any answer, as proxies log it. */
export const UNANSWERED = 499

/** Starts the clock. Returns what to call once the request has been answered. */
export function observe(request: IncomingMessage, { log, meter }: { log: Log; meter: Meter }) {
  const started = performance.now()
  return (status: number): void => {
    const [note, ms] = [noteOn(request), performance.now() - started]
    meter.count('requests_total', { route: note.route, status })
    meter.time('request_seconds', { route: note.route }, ms)
    log.debug({ ...note, status, ms: Math.round(ms * 10) / 10 }, 'request')
  }
}
