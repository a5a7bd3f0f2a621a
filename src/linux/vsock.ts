import { closeSync } from 'node:fs'
import { check, libc, O_CLOEXEC, O_NONBLOCK } from './libc.ts'
import { SOCK_STREAM } from './unix-sockets.ts'

// Only a guest calls these. On the host, Firecracker's end of VSOCK is a Unix socket.

const AF_VSOCK = 40
const ANY_CID = 0xffff_ffff
const CID_WORD = 2

export const vsockAddress = (cid: number, port: number) => Uint32Array.of(AF_VSOCK, port, cid, 0)
export const vsockSocket = (flags = 0) => check(libc.socket(AF_VSOCK, SOCK_STREAM | O_CLOEXEC | flags, 0), 'AF_VSOCK')

export function listenOnVsock(port: number): number {
  const [fd, address] = [vsockSocket(O_NONBLOCK), vsockAddress(ANY_CID, port)]
  check(libc.bind(fd, address, address.byteLength), 'bind')
  check(libc.listen(fd, 8), 'listen')
  return fd
}

/** The next connection, unless there is none or it comes from another machine than that. */
export function acceptFromCid(listener: number, cid: number): number | undefined {
  const peer = vsockAddress(0, 0)
  const fd = libc.accept4(listener, peer, Uint32Array.of(peer.byteLength), O_CLOEXEC | O_NONBLOCK)
  if (fd < 0) return undefined
  if (peer[CID_WORD] === cid) return fd
  closeSync(fd)
  return undefined
}
