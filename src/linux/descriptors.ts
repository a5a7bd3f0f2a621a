import { closeSync, openSync } from 'node:fs'
import { constants } from 'node:os'
import { KiB } from '../common/limits.ts'
import { check, errno, libc, O_CLOEXEC, O_NONBLOCK, systemError } from './libc.ts'

const { EAGAIN, EINTR, ENXIO } = constants.errno
const F_GETFL = 3
const F_SETFL = 4
const F_SETPIPE_SZ = 1031
const F_GETPIPE_SZ = 1032
const SEEK_DATA = 3
const FIONREAD = 0x541b
const LOCK_EXCLUSIVE_NOW = 2 | 4

export const WOULD_BLOCK = -1
export const FAILED = -2

function transferred(result: number | bigint, onFailure: number): number {
  if (result >= 0) return Number(result)
  const number = errno()
  return number === EAGAIN || number === EINTR ? WOULD_BLOCK : onFailure
}

/** The bytes read, `WOULD_BLOCK`, or 0 once the descriptor has ended or failed. */
export const readSome = (fd: number, into: Buffer) => transferred(libc.read(fd, into, into.length), 0)

/** The same, for where a failure must not pass for an end: it gives `FAILED`. */
export const readOrFail = (fd: number, into: Buffer) => transferred(libc.read(fd, into, into.length), FAILED)

/** The bytes written, `WOULD_BLOCK`, or 0 once the descriptor has failed. */
export const writeSome = (fd: number, bytes: Buffer) => transferred(libc.write(fd, bytes, bytes.length), 0)

export function setNonBlocking(fd: number): void {
  check(libc.fcntl(fd, F_SETFL, libc.fcntl(fd, F_GETFL, 0) | O_NONBLOCK), 'fcntl')
}

export function bytesWaiting(fd: number): number {
  const count = new Int32Array(1)
  libc.ioctl(fd, FIONREAD, count)
  return count[0] as number
}

/** Where a sparse file next has data, at or after that offset. Undefined if only a hole is left. */
export function nextData(fd: number, offset: number): number | undefined {
  const found = libc.lseek(fd, offset, SEEK_DATA)
  return found < 0 && errno() === ENXIO ? undefined : check(found, 'SEEK_DATA')
}

export function pipe(): { read: number; write: number } {
  const fds = new Int32Array(2)
  check(libc.pipe2(fds, O_CLOEXEC), 'pipe')
  return { read: fds[0] as number, write: fds[1] as number }
}

export const USUAL_PIPE = 64 * KiB

/** Does nothing to a descriptor that is no pipe, or where the kernel refuses. */
export function widenPipe(fd: number, bytes: number): void {
  if (libc.fcntl(fd, F_GETPIPE_SZ, 0) < bytes) libc.fcntl(fd, F_SETPIPE_SZ, bytes)
}

/** Takes a lock that lasts until the descriptor is closed or the process ends. Undefined if another holds it. */
export function tryLock(path: string): number | undefined {
  const fd = openSync(path, 'a', 0o600)
  if (libc.flock(fd, LOCK_EXCLUSIVE_NOW) === 0) return fd
  const number = errno()
  closeSync(fd)
  if (number !== EAGAIN) throw systemError(`lock ${path}`, number)
  return undefined
}
