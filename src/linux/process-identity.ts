import { readdirSync, readFileSync, readlinkSync, statSync } from 'node:fs'
import { hasCode } from '../common/errors.ts'

/** A PID alone can be reused, and a process can exec. These together name one run of one program. */
export interface ProcessIdentity {
  pid: number
  /** The kernel's boot, and the process's start in ticks since then. */
  started: string
  /** The executable's device and inode. */
  executable: string
}

function ifPresent<T>(read: () => T): T | undefined {
  try {
    return read()
  } catch (error) {
    if (hasCode(error, 'ENOENT', 'ESRCH')) return undefined
    throw error
  }
}

export function processStatus(pid: number) {
  const line = ifPresent(() => readFileSync(`/proc/${pid}/stat`, 'latin1'))
  if (!line) return undefined
  // The name before these fields is the process's own choice, and may hold anything.
  const fields = line.slice(line.lastIndexOf(')') + 2).split(' ')
  const field = (number: number) => Number(fields[number - 3])
  return {
    pid,
    state: fields[0],
    parent: field(4),
    group: field(5),
    session: field(6),
    start: field(22),
    pages: field(24),
  }
}

export const allProcesses = () =>
  readdirSync('/proc').flatMap((name) => (/^\d+$/.test(name) && processStatus(Number(name))) || [])

export function fileIdentity(path: string): string {
  const { dev, ino } = statSync(path, { bigint: true })
  return `${dev}:${ino}`
}

let bootId: string | undefined

export function kernelBoot(): string {
  bootId ??= readFileSync('/proc/sys/kernel/random/boot_id', 'latin1').trim()
  return bootId
}

/** Undefined for a process that has ended. */
export function identify(pid: number): ProcessIdentity | undefined {
  const executable = ifPresent(() => fileIdentity(`/proc/${pid}/exe`))
  const status = processStatus(pid)
  return executable && status ? { pid, started: `${kernelBoot()}:${status.start}`, executable } : undefined
}

export function identifyStarted(pid: number, what: string): ProcessIdentity {
  const identity = identify(pid)
  if (!identity) throw new Error(`the ${what} process ended as soon as it started`)
  return identity
}

/** How the process now at that PID differs from the one recorded, if it does. */
export function processChange(recorded: ProcessIdentity): string | undefined {
  const current = identify(recorded.pid)
  if (!current) return 'has ended'
  if (current.started !== recorded.started) return 'has another start time'
  return current.executable === recorded.executable ? undefined : 'runs another executable'
}

/** The inode of the socket that a process holds as this descriptor. */
export function socketInode(pid: number, fd: number | string): number | undefined {
  const inode = ifPresent(() => readlinkSync(`/proc/${pid}/fd/${fd}`))?.match(/^socket:\[(\d+)\]$/)?.[1]
  return inode ? Number(inode) : undefined
}

/** A runtime's transport is among its last descriptors, so the search starts there. */
export const holdsSocket = (pid: number, inode: number) =>
  (ifPresent(() => readdirSync(`/proc/${pid}/fd`)) ?? []).reverse().some((fd) => socketInode(pid, fd) === inode)
