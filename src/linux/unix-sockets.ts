import { closeSync, readSync, writeSync } from 'node:fs'
import type { Socket } from 'node:net'
import { limits } from '../common/limits.ts'
import { check, libc, O_CLOEXEC, systemError } from './libc.ts'

export const AF_UNIX = 1
export const SOCK_STREAM = 1
export const SOL_SOCKET = 1
const SO_SNDBUF = 7
const SO_PEERCRED = 17

export interface PeerCredentials {
  pid: number
  uid: number
}

export const descriptorOf = (socket: Socket) => (socket as unknown as { _handle: { fd: number } })._handle.fd

/** Who called `listen` or `connect` at the other end of this very connection, as the kernel recorded it. */
export function peerCredentials(socket: Socket | number): PeerCredentials {
  const ucred = new Uint32Array(3)
  const fd = typeof socket === 'number' ? socket : descriptorOf(socket)
  check(libc.getsockopt(fd, SOL_SOCKET, SO_PEERCRED, ucred, Uint32Array.of(ucred.byteLength)), 'SO_PEERCRED')
  return { pid: ucred[0] as number, uid: ucred[1] as number }
}

/** By default a Unix socket holds less than one large frame, so every such write would be split and copied. */
export function widenSocket(fd: number): void {
  libc.setsockopt(fd, SOL_SOCKET, SO_SNDBUF, Int32Array.of(limits.streamWindow), 4)
}

export function socketPair(): [number, number] {
  const fds = new Int32Array(2)
  check(libc.socketpair(AF_UNIX, SOCK_STREAM | O_CLOEXEC, 0, fds), 'socketpair')
  for (const fd of fds) widenSocket(fd)
  return [fds[0] as number, fds[1] as number]
}

const AF_NETLINK = 16
const SOCK_DGRAM = 2
const NETLINK_SOCK_DIAG = 4
const SOCK_DIAG_BY_FAMILY = 20
const NLM_F_REQUEST = 1
const UDIAG_SHOW_PEER = 4
const UNIX_DIAG_PEER = 2
const ANY = 0xffff_ffff

/** The inode of the socket that the one with this inode is connected to, or 0. Asks the kernel's sock_diag. */
export function peerInode(inode: number): number {
  const header = [40, SOCK_DIAG_BY_FAMILY | (NLM_F_REQUEST << 16), 0, 0]
  const request = Uint32Array.of(...header, AF_UNIX, ANY, inode, UDIAG_SHOW_PEER, ANY, ANY)
  const fd = check(libc.socket(AF_NETLINK, SOCK_DGRAM | O_CLOEXEC, NETLINK_SOCK_DIAG), 'sock_diag')
  try {
    writeSync(fd, request)
    const reply = Buffer.alloc(256)
    const length = readSync(fd, reply)
    if (reply.readUInt16LE(4) !== SOCK_DIAG_BY_FAMILY) throw systemError('sock_diag', -reply.readInt32LE(16))
    for (let at = 32; at + 8 <= length; at += (reply.readUInt16LE(at) + 3) & ~3) {
      if (reply.readUInt16LE(at + 2) === UNIX_DIAG_PEER) return reply.readUInt32LE(at + 4)
    }
    return 0
  } finally {
    closeSync(fd)
  }
}
