import { AsyncLocalStorage } from 'node:async_hooks'

export const REQUEST_ID_HEADER = 'x-request-id'
export const LONGEST_REQUEST_ID = 64
const PLAIN = new RegExp(`^[\\w.-]{1,${LONGEST_REQUEST_ID}}$`)

/** Only such text needs no escaping in a header, in JSON or in a log. */
export const asRequestId = (value: unknown) => (typeof value === 'string' && PLAIN.test(value) ? value : undefined)

const current = new AsyncLocalStorage<string | undefined>()

/** Whatever `work` goes on to ask of workers is put down to that request. */
export const forRequest = <T>(id: string | undefined, work: () => T): T =>
  id === undefined ? work() : current.run(id, work)

export const currentRequestId = () => current.getStore()
