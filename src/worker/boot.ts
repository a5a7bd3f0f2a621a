import { readToEnd } from '../wire/stream.ts'
import { type BridgeConnection, finished } from './bridge-connection.ts'
import type { Guest } from './host.ts'

/** Has a new guest mount its root, with the saved disk that it was launched from, if any. */
export async function boot(bridge: BridgeConnection, guest: Pick<Guest, 'sendDisk'>): Promise<void> {
  const stream = bridge.operate('boot', {})
  await Promise.all([guest.sendDisk(stream).then(() => stream.end()), readToEnd(stream)]).finally(() =>
    stream.abort(finished),
  )
}

/** An image may lack a shell, and then there is only less to gain. */
export async function rehearse(bridge: BridgeConnection, caCertificate: string): Promise<void> {
  const stream = bridge.operate('rehearse', { caCertificate })
  await readToEnd(stream, () => {}).catch(() => {})
  stream.abort(finished)
}
