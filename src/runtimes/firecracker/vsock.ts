import { closeSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import { BerthError } from '../../common/errors.ts'
import { SECOND } from '../../common/limits.ts'
import { readSome, WOULD_BLOCK, writeSome } from '../../linux/descriptors.ts'
import { widenSocket } from '../../linux/unix-sockets.ts'
import { AGENT_GREETING, AGENT_VSOCK_PORT } from '../../wire/guest-layout.ts'
import type { Started } from '../runtime.ts'
import { callApi } from './api.ts'
import { jailed } from './jail.ts'
import { connectVerified, distrust } from './verified-socket.ts'

export const HOST_CID = 2
export const VSOCK_DEVICE = { guest_cid: 3, uds_path: jailed.vsock }

const OPENING = new RegExp(`^OK \\d+\n${AGENT_GREETING}$`)
const FIRST_PATIENCE = SECOND
const RETRY_MS = 10

/** The guest behind the socket must be this one, and its device the one that Berth gave it. */
async function requireIdentity(guest: Started, late: AbortSignal): Promise<{ isPaused: boolean }> {
  const { id, state } = await callApi(guest, 'GET /', undefined, late)
  const { guest_cid, uds_path } = Object((await callApi(guest, 'GET /vm/config', undefined, late)).vsock)
  if (id !== guest.name) distrust('that Firecracker runs another virtual machine')
  if (guest_cid !== VSOCK_DEVICE.guest_cid || uds_path !== VSOCK_DEVICE.uds_path) {
    distrust("the virtual machine's VSOCK device is not the one that it was given")
  }
  return { isPaused: state === 'Paused' }
}

/** `closed` if nothing listens yet. A connection that a snapshot's reset overtook stays `silent`. */
async function greet(fd: number, ms: number, late: AbortSignal): Promise<'greeted' | 'closed' | 'silent'> {
  writeSome(fd, Buffer.from(`CONNECT ${AGENT_VSOCK_PORT}\n`))
  const heard = Buffer.alloc(64)
  for (let [filled, until] = [0, performance.now() + ms]; performance.now() < until; ) {
    const length = readSome(fd, heard.subarray(filled))
    if (length === 0) return 'closed'
    if (length === WOULD_BLOCK) await sleep(1, undefined, { signal: late })
    else filled += length
    if (OPENING.test(heard.toString('latin1', 0, filled))) return 'greeted'
  }
  return 'silent'
}

export async function dialAgent(guest: Started, deadlineMs: number): Promise<number> {
  const late = AbortSignal.timeout(deadlineMs)
  try {
    // Some releases hang VSOCK if told to resume a machine that is running.
    if ((await requireIdentity(guest, late)).isPaused) await callApi(guest, 'PATCH /vm', { state: 'Resumed' }, late)
    for (let patience = FIRST_PATIENCE; ; await sleep(RETRY_MS, undefined, { signal: late })) {
      const fd = await connectVerified(guest, 'vsock', late)
      const outcome = await greet(fd, patience, late).catch(() => 'closed')
      if (outcome === 'greeted') {
        widenSocket(fd)
        return fd
      }
      closeSync(fd)
      if (outcome === 'silent') patience *= 2
    }
  } catch (error) {
    if (!late.aborted) throw error
    throw new BerthError('unavailable', `the virtual machine's agent did not answer within ${deadlineMs / SECOND} s`)
  }
}
