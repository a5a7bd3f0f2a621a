import { ptr } from 'bun:ffi'
import { closeSync } from 'node:fs'
import { check, cString, libc, O_CLOEXEC, O_NONBLOCK, systemError } from './libc.ts'
import { AF_UNIX, SOCK_STREAM, SOL_SOCKET } from './unix-sockets.ts'

// Unix sockets by bare descriptor, since `node:net` cannot carry descriptors over one.

const SCM_RIGHTS = 1
const MSG_CMSG_CLOEXEC = 0x4000_0000
const CONTROL_HEADER_WORDS = 4

function unixSocket(call: 'bind' | 'connect', path: string, flags: number): number {
  const fd = check(libc.socket(AF_UNIX, SOCK_STREAM | O_CLOEXEC | flags, 0), 'socket')
  const address = Buffer.concat([Buffer.of(AF_UNIX, 0), cString(path)])
  if (libc[call](fd, address, address.length) === 0) return fd
  const error = systemError(`${call} ${path}`)
  closeSync(fd)
  throw error
}

export const connectTo = (path: string, flags = 0) => unixSocket('connect', path, flags)

export function listenAt(path: string): number {
  const fd = unixSocket('bind', path, O_NONBLOCK)
  check(libc.listen(fd, 128), 'listen')
  return fd
}

export function acceptFrom(listener: number): number | undefined {
  const fd = libc.accept4(listener, null, null, O_CLOEXEC | O_NONBLOCK)
  return fd < 0 ? undefined : fd
}

// One byte of data and room for the control message, kept alive because the header points into them.
const byte = new Uint8Array(1)
const control = new Int32Array(CONTROL_HEADER_WORDS + 4)
const vector = new BigUint64Array(2)

function messageHeader(): BigUint64Array {
  vector.set([BigInt(ptr(byte)), 1n])
  return BigUint64Array.from([0, 0, ptr(vector), 1, ptr(control), control.byteLength, 0], BigInt)
}

export function sendDescriptors(socket: number, fds: [number, number, number]): void {
  control.set([(CONTROL_HEADER_WORDS + fds.length) * 4, 0, SOL_SOCKET, SCM_RIGHTS, ...fds])
  check(libc.sendmsg(socket, messageHeader(), 0), 'sendmsg')
}

/** The descriptors that came with the next byte. */
export function receiveDescriptors(socket: number): number[] {
  control.fill(0)
  if (libc.recvmsg(socket, messageHeader(), MSG_CMSG_CLOEXEC) <= 0 || control[3] !== SCM_RIGHTS) return []
  return [...control.subarray(CONTROL_HEADER_WORDS, (control[0] as number) / 4)]
}
