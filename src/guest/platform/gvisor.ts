import { BerthError } from '../../common/errors.ts'
import { setNonBlocking } from '../../linux/descriptors.ts'
import { withholdAdministration } from '../../linux/privileges.ts'
import { allProcesses } from '../../linux/process-identity.ts'
import { after } from '../loop.ts'
import type { Transport } from '../transport.ts'
import type { Platform } from './platform.ts'

const STDIN = 0
const RETRY_MS = 10

function notHere(): never {
  throw new BerthError('unimplemented', 'that is only for a virtual machine')
}

/** gVisor takes its time and randomness from the host, and the worker watches its memory. */
export function underGvisor(transport: Transport): Platform {
  setNonBlocking(STDIN)
  // A restore puts a new socket behind the same descriptor, and nothing announces that.
  const listen = () => transport.use(STDIN, () => void after(RETRY_MS, listen))
  listen()
  return {
    hostFd: STDIN,
    lull: {
      isAwaited: () => transport.hasWorked,
      came() {
        // With no other process, nothing can happen here until the next request.
        const isIdle = allProcesses().length === 1
        if (isIdle) transport.reportIdle()
        return isIdle
      },
    },
    overlayOptions: [],
    booted: withholdAdministration,
    resume() {},
    hold: notHere,
    awaitMemoryKill: notHere,
  }
}
