import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { MiB } from '../src/common/limits.ts'
import { cgroupOf } from '../test/support/machine-state.ts'
import type { GuestNote, Server } from '../test/support/server.ts'

export const sum = (numbers: number[]) => numbers.reduce((total, each) => total + each, 0)

const TICK_MS = 10
function processMs(pid: number): number {
  const [, afterName] = readFileSync(`/proc/${pid}/stat`, 'latin1').split(') ')
  return sum(afterName.split(' ').slice(11, 13).map(Number)) * TICK_MS
}

/** Returns how to read the CPU time, in milliseconds, of Berth's own processes and of its present sandboxes. */
export function cpuMeter(server: Server): () => number {
  const pids = ['control', 'w1', 'w2'].map((name) => server.pidOf(name))
  const cgroups = server.guests().map((guest) => cgroupOf(guest).parent())
  return () => sum(pids.map(processMs)) + sum(cgroups.map((cgroup) => cgroup.cpuMilliseconds()))
}

/** The anonymous and shared memory of a guest, its runtime and its bridge: all but files and the host kernel's own. */
export function privateMiB(guest: GuestNote): number {
  const stat = readFileSync(join(cgroupOf(guest).parent().location.folders.memory, 'memory.stat'), 'latin1')
  const lines = stat.matchAll(guest.cgroup.version === 1 ? /^total_(?:rss|shmem) (\d+)/gm : /^(?:anon|shmem) (\d+)/gm)
  return sum([...lines].map(([, bytes]) => Number(bytes))) / MiB
}
