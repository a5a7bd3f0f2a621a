import { closeSync } from 'node:fs'
import { reseedKernel, setWallClock } from '../../linux/clone-state.ts'
import { writeSome } from '../../linux/descriptors.ts'
import { acceptFromCid, listenOnVsock } from '../../linux/vsock.ts'
import { AGENT_GREETING, AGENT_VSOCK_PORT, type MachineSettings } from '../../wire/guest-layout.ts'
import { whileReadable } from '../loop.ts'
import { aroundSpawns } from '../processes/children.ts'
import type { ProcessTable } from '../processes/process-table.ts'
import type { Transport } from '../transport.ts'
import { MemoryKills } from './memory-kills.ts'
import type { Platform } from './platform.ts'
import { Workload } from './workload.ts'

/** The time is as old as its journey here, so a clock that is nearly right is left alone. */
const CLOCK_TOLERANCE = 100

export function inVirtualMachine(transport: Transport, processes: ProcessTable, settings: MachineSettings): Platform {
  const workload = new Workload()
  const kills = new MemoryKills((pid) => processes.killedByKernel(pid, settings.memoryMiB))
  aroundSpawns((spawn) => workload.admit(spawn))

  // A snapshot resets every connection, and leaves the listener.
  const listener = listenOnVsock(AGENT_VSOCK_PORT)
  whileReadable(listener, () => {
    const fd = acceptFromCid(listener, settings.hostCid)
    if (fd === undefined) return
    transport.use(fd, () => closeSync(fd))
    writeSome(fd, Buffer.from(AGENT_GREETING))
  })

  return {
    // Linux would otherwise refuse to rename a folder of the image.
    overlayOptions: ['redirect_dir=on'],
    booted() {},
    hold: () => workload.setFrozen(true),
    resume({ now, seed }) {
      if (Math.abs(Date.now() - now) > CLOCK_TOLERANCE) setWallClock(now)
      reseedKernel(Buffer.from(seed, 'hex'))
      workload.setFrozen(false)
    },
    awaitMemoryKill: (stream) => kills.next(stream),
  }
}
