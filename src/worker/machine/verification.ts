import { BerthError, hasCode } from '../../common/errors.ts'
import { deny, Unverified } from '../../identity/verdict.ts'
import { holdsSocket, type ProcessIdentity, processChange, socketInode } from '../../linux/process-identity.ts'
import { type PeerCredentials, peerInode } from '../../linux/unix-sockets.ts'
import { BRIDGE_TRANSPORT_FD, BRIDGE_UID_BASE } from '../../wire/bridge-calls.ts'

/** The processes that a worker started for one generation, as it recorded them. */
export interface Processes {
  runtime: ProcessIdentity
  bridge: ProcessIdentity
}

function fail(why: string): never {
  throw new Unverified(deny('bridge'), why)
}

/** The kernel knows of none if the socket has just closed, or was made in another network namespace. */
function farEndOf(inode: number): number | undefined {
  try {
    return peerInode(inode)
  } catch (error) {
    if (hasCode(error, 'ENOENT')) return undefined
    throw error
  }
}

/**
 * Follows the kernel's evidence from a connection to the guest: its peer is the recorded bridge, and the peer of
 * that bridge's transport is held by the recorded runtime. Paths are never evidence.
 */
export function verifyPath(peer: PeerCredentials, { runtime, bridge }: Processes): void {
  if (peer.pid !== bridge.pid || peer.uid !== BRIDGE_UID_BASE + bridge.pid) {
    fail(`process ${peer.pid} (uid ${peer.uid}) listens where the bridge should`)
  }
  // SO_PEERCRED would name whoever made the socket pair, not who holds it.
  const transport = socketInode(bridge.pid, BRIDGE_TRANSPORT_FD)
  const farEnd = transport && farEndOf(transport)
  const reachesRuntime = farEnd && holdsSocket(runtime.pid, farEnd)
  // After the look, so that what was looked at is shown to have been these processes.
  for (const [name, recorded] of Object.entries({ bridge, runtime })) {
    const change = processChange(recorded)
    // That is a crash to be mended, and callers should wait for it, not be denied.
    if (change === 'has ended') throw new BerthError('unavailable', `the ${name} process has ended`)
    if (change) fail(`the ${name} process ${change}`)
  }
  if (!reachesRuntime) fail("the bridge's transport does not lead to the runtime process")
}
