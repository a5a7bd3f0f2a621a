import { closeSync } from 'node:fs'
import type { Socket } from 'node:net'
import { constants } from 'node:os'
import { limits } from '../common/limits.ts'
import { check, errno, libc, O_CLOEXEC, O_NONBLOCK, systemError } from './libc.ts'
import { descriptorOf, SOCK_STREAM, SOL_SOCKET } from './unix-sockets.ts'

const [AF_INET, AF_INET6] = [2, 10]
const [SOL_IP, SO_ORIGINAL_DST] = [0, 80]
const [IPPROTO_TCP, TCP_NODELAY] = [6, 1]
const [SO_ERROR, SO_RCVBUF, SO_LINGER] = [4, 8, 13]
const SHUT_WR = 1

/** Where a connection was going before the kernel redirected it here. */
export function originalDestination(socket: Socket): { address: string; port: number } {
  const address = Buffer.alloc(16)
  check(libc.getsockopt(descriptorOf(socket), SOL_IP, SO_ORIGINAL_DST, address, Uint32Array.of(16)), 'SO_ORIGINAL_DST')
  return { address: address.subarray(4, 8).join('.'), port: address.readUInt16BE(2) }
}

/** Starts a non-blocking connection. Once the descriptor is writable, `isConnected` tells how that went. */
export function connectToLoopback(version: 4 | 6, port: number): number {
  const family = version === 4 ? AF_INET : AF_INET6
  const address = Buffer.alloc(version === 4 ? 16 : 28)
  address.writeUInt16LE(family)
  address.writeUInt16BE(port, 2)
  if (version === 4) address.set([127, 0, 0, 1], 4)
  else address[23] = 1
  const fd = check(libc.socket(family, SOCK_STREAM | O_CLOEXEC | O_NONBLOCK, 0), 'socket')
  libc.setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, Int32Array.of(1), 4)
  libc.setsockopt(fd, SOL_SOCKET, SO_RCVBUF, Int32Array.of(limits.recordPayload), 4)
  const failure = libc.connect(fd, address, address.length) < 0 ? errno() : 0
  if (failure === 0 || failure === constants.errno.EINPROGRESS) return fd
  closeSync(fd)
  throw systemError(`connect to port ${port}`, failure)
}

export function isConnected(fd: number): boolean {
  const error = new Int32Array(1)
  return libc.getsockopt(fd, SOL_SOCKET, SO_ERROR, error, Uint32Array.of(4)) === 0 && error[0] === 0
}

export function endSending(fd: number): void {
  libc.shutdown(fd, SHUT_WR)
}

/** Makes the close that follows a reset. */
export function resetOnClose(fd: number): void {
  libc.setsockopt(fd, SOL_SOCKET, SO_LINGER, Int32Array.of(1, 0), 8)
}
