import { closeSync, fstatSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import { SocketFolder } from '../../channels/socket-folder.ts'
import { BerthError } from '../../common/errors.ts'
import { deny, Unverified } from '../../identity/verdict.ts'
import { connectTo } from '../../linux/descriptor-passing.ts'
import { O_NONBLOCK } from '../../linux/libc.ts'
import { holdsSocket, type ProcessIdentity, processChange } from '../../linux/process-identity.ts'
import { peerCredentials, peerInode } from '../../linux/unix-sockets.ts'
import type { Started } from '../runtime.ts'
import { Jail, jailed, uidOf } from './jail.ts'

export function distrust(why: string): never {
  throw new Unverified(deny('bridge'), why)
}

function requireUnchanged(process: ProcessIdentity): void {
  const change = processChange(process)
  if (change === 'has ended') throw new BerthError('unavailable', 'the virtual machine has ended')
  if (change) distrust(`the Firecracker process ${change}`)
}

/**
 * Connects to one of a machine's sockets, and returns the descriptor, unused, only if the kernel shows that the
 * recorded Firecracker made the listener and holds the far end of this very connection.
 */
export async function connectVerified(guest: Started, socket: 'api' | 'vsock', late: AbortSignal): Promise<number> {
  const { pid } = guest.process
  using jail = new SocketFolder(new Jail(guest).root)
  const fd = connectTo(jail.pathOf(jailed[socket]), O_NONBLOCK)
  try {
    const peer = peerCredentials(fd)
    if (peer.pid !== pid || peer.uid !== uidOf(pid)) {
      distrust(`process ${peer.pid} (uid ${peer.uid}) listens where Firecracker should`)
    }
    // The far end has no inode until it is accepted.
    const farEndNow = () => peerInode(fstatSync(fd).ino)
    let farEnd = farEndNow()
    for (; !farEnd; farEnd = farEndNow()) {
      requireUnchanged(guest.process)
      await sleep(1, undefined, { signal: late })
    }
    const isHeld = holdsSocket(pid, farEnd)
    // After the look, so that what was looked at is shown to have been that process.
    requireUnchanged(guest.process)
    if (!isHeld) distrust('another process than Firecracker took the connection')
    return fd
  } catch (error) {
    closeSync(fd)
    throw error
  }
}
