import { join } from 'node:path'
import { Cgroup, type CgroupLocation } from '../../src/linux/cgroup.ts'
import type { RuntimeRecord } from '../../src/worker/records.ts'
import { type GuestNote, readIfPresent, type Server } from './server.ts'
import { until } from './until.ts'

// What the kernel and the data folder show, whatever the API says.

/** Paths in the data folder. One that is removed during the search may be left out. */
export function pathsIn(server: { dataDir: string }, pattern: string): string[] {
  try {
    return [...new Bun.Glob(pattern).scanSync({ cwd: server.dataDir, onlyFiles: false, absolute: true })]
  } catch {
    return pathsIn(server, pattern)
  }
}

export const recordOf = (server: Server, worker: string, sandboxId: string): RuntimeRecord | undefined =>
  JSON.parse(readIfPresent(join(server.dataDir, 'workers', worker, 'records', `${sandboxId}.json`)) || 'null') ??
  undefined

export const cgroupOf = (guest: GuestNote) => new Cgroup(guest.cgroup as CgroupLocation)

export function isFrozen(guest: GuestNote): boolean {
  const { path, freeze } = cgroupOf(guest).freezer
  return readIfPresent(path).trim() === freeze
}

/** Whether the process can still run an instruction of its own. */
export function isAlive(pid: number): boolean {
  const status = readIfPresent(`/proc/${pid}/status`)
  const isKilled = /^ShdPnd:\s*\w*[13579bdf]\w\w$/m.test(status)
  return status !== '' && !isKilled && !/^State:\s*[ZX]/m.test(status)
}

/** An idle guest is frozen, and on cgroup v1 it would not die before its next request. */
export async function crashRuntime(guest: GuestNote): Promise<void> {
  const { pid } = guest.guest.processes.runtime
  process.kill(pid, 'SIGKILL')
  await until(() => {
    if (isFrozen(guest)) cgroupOf(guest).setFrozen(false)
    return !readIfPresent(`/proc/${pid}/cmdline`)
  })
}

/** The one guest that a sandbox has, once any that it has left behind are gone. */
export const soleGuest = (server: Server, sandbox: { sandboxId: string }): Promise<GuestNote> =>
  until(() => {
    const [guest, ...others] = server.guests(sandbox)
    return others.length === 0 && guest?.guest ? guest : undefined
  })

export async function workersOf(server: Server): Promise<{ id: string; state: string; sandboxes: number }[]> {
  return (await server.api('GET', '/berth/v1/workers').catch(() => undefined))?.body ?? []
}

export const workerIs = (server: Server, name: string, state: string) =>
  until(async () => (await workersOf(server)).some((worker) => worker.id === name && worker.state === state))

export const recover = (server: Server, { sandboxId }: { sandboxId: string }, snapshot?: string) =>
  server.api('POST', `/berth/v1/sandboxes/${sandboxId}/recover`, { snapshot })

export const commandLineOf = (pid: string) => (/^\d+$/.test(pid) ? readIfPresent(`/proc/${pid}/cmdline`) : '')
