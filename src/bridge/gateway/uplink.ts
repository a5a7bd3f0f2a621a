import { connect } from 'node:net'
import type { Duplex } from 'node:stream'
import { readLine } from '../../channels/first-bytes.ts'
import { MarkedStream } from '../../channels/marked-stream.ts'
import { BerthError } from '../../common/errors.ts'
import { MINUTE } from '../../common/limits.ts'
import { UPLINK_SOCKET, type UplinkAnswer, type UplinkRequest } from '../../wire/egress.ts'
import type { Gate } from './gate.ts'

/**
 * Asks the worker for a connection to the outside, which it refuses for the ranges that are closed to every sandbox.
 * The gate stops it dead, and starts it again without losing a byte.
 */
export async function dialUplink(request: UplinkRequest, gate: Gate): Promise<Duplex> {
  const socket = connect({ path: `/${UPLINK_SOCKET}`, allowHalfOpen: true }).on('error', () => {})
  socket.write(`${JSON.stringify(request)}\n`)
  const line = await readLine(socket, MINUTE)
  const { refused, failed }: UplinkAnswer = line ? JSON.parse(line.toString()) : { failed: 'the worker did not answer' }
  if (refused === undefined && failed === undefined) return new MarkedStream(socket, gate.opened)
  socket.destroy()
  throw refused ? new BerthError('permission_denied', refused) : new BerthError('bad_gateway', failed ?? '')
}
