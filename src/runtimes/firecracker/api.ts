import { once } from 'node:events'
import { request } from 'node:http'
import { Socket } from 'node:net'
import { BerthError } from '../../common/errors.ts'
import { KiB, MINUTE } from '../../common/limits.ts'
import type { Started } from '../runtime.ts'
import { connectVerified } from './verified-socket.ts'

/** A snapshot takes as long as its memory does to write. */
const LONGEST_CALL = 10 * MINUTE
const LONGEST_ANSWER = 64 * KiB

/** One call to a machine's Firecracker, over a connection that is verified for it. */
export async function callApi(
  guest: Started,
  line: `${'GET' | 'PUT' | 'PATCH'} /${string}`,
  body?: object,
  signal = AbortSignal.timeout(LONGEST_CALL),
): Promise<Record<string, unknown>> {
  const [method, path] = line.split(' ')
  const socket = new Socket({ fd: await connectVerified(guest, 'api', signal), readable: true, writable: true })
  try {
    const call = request({ method, path, signal, createConnection: () => socket }).end(JSON.stringify(body))
    // The signal may yet fire, or the socket fail, when nothing waits for it.
    call.on('error', () => {})
    const [response] = await once(call, 'response')
    let text = ''
    for await (const bytes of response) {
      text += bytes
      if (text.length > LONGEST_ANSWER) throw new BerthError('protocol', 'Firecracker gave an endless answer')
    }
    const answer = Object(JSON.parse(text || '{}'))
    if (response.statusCode < 300) return answer
    throw new Error(`Firecracker refused ${line}: ${String(answer.fault_message).slice(0, 500)}`)
  } finally {
    socket.destroy()
  }
}
