import { asRequestId, currentRequestId, LONGEST_REQUEST_ID } from '../common/request-id.ts'
import { type Frame, HEADER_BYTES } from './frame.ts'
import type { Dispatch } from './rpc.ts'

// How a request's ID reaches a worker. It is only for logs, and decides nothing.

/** Adds it to each call that is made for a request. */
export const traced =
  (call: Dispatch): Dispatch =>
  (method, request) =>
    call(method, { ...(request as object), requestId: currentRequestId() })

export const requestIdOfCall = (request: unknown) => asRequestId(Object(request).requestId)

const FIELD = '"requestId":"'
const ID_START = HEADER_BYTES + '{'.length + FIELD.length

/** The first field of an open's payload, where a worker finds it without parsing the rest. */
export const requestIdField = (id: string | undefined) => (id ? `${FIELD}${id}",` : '')

export function requestIdOfOpen(frame: Frame): string | undefined {
  const start = frame.toString('latin1', HEADER_BYTES + 1, ID_START + LONGEST_REQUEST_ID + 1)
  return start.startsWith(FIELD) ? asRequestId(start.slice(FIELD.length, start.indexOf('"', FIELD.length))) : undefined
}
