import { X509Certificate } from 'node:crypto'
import { once } from 'node:events'
import { rmSync } from 'node:fs'
import * as net from 'node:net'
import * as tls from 'node:tls'
import { BerthError, hasCode, messageOf } from '../common/errors.ts'
import { unbracketed } from '../common/host-names.ts'
import { SECOND } from '../common/limits.ts'
import { parse } from '../common/parse.ts'
import type { WorkerId } from '../identity/execution.ts'
import { peerCredentials } from '../linux/unix-sockets.ts'
import { Hello } from '../wire/cluster-calls.ts'
import { encodeFrame, FrameType, jsonOf } from '../wire/frame.ts'
import type { Link } from '../wire/link.ts'
import type { SocketFolder } from './socket-folder.ts'
import { SocketLink } from './socket-link.ts'

/** The control process's uid. It is in no user database, and far above the ranges that those use. */
export const CONTROL_UID = 1_899_999_999
export const CONTROL_ADDRESS = 'unix:control.sock'
const HANDSHAKE_MS = 5 * SECOND
export const JOIN_MS = 20 * SECOND
export const STRANGERS_AT_ONCE = 256

/** In PEM. */
export interface KeyPair {
  cert: string
  key: string
}

export type TlsCredentials = KeyPair & { ca: string }

export type PeerName = { role: 'control' } | { role: 'worker'; worker: WorkerId; podUid?: string }

/** The name in a peer's certificate. */
const certificateName = (peer: PeerName) => (peer.role === 'control' ? 'control.berth' : `${peer.worker}.worker.berth`)

/** A pod's certificate also names its UID. */
export const certificateNames = (peer: PeerName) => [
  certificateName(peer),
  ...(peer.role === 'worker' && peer.podUid ? [`${peer.podUid}.pod.berth`] : []),
]

export function hostAndPort(address: string): { host: string; port: number } {
  const url = URL.parse(address)
  if (url?.protocol !== 'tls:' || !url.port) throw new BerthError('invalid_argument', `${address} is not HOST:PORT`)
  return { host: unbracketed(url.hostname), port: Number(url.port) }
}

/** Serves a TLS client that has no certificate. `shown` is the one that this end presented. `onClose` is taken. */
export type ServeStranger = (link: Link, shown: Uint8Array) => void

/**
 * Authenticated links between the control process and workers. `unix:NAME` is a socket on this machine, where the
 * kernel vouches for the peer's uid; `tls://HOST:PORT` is mutual TLS 1.3, where its certificate gives its name.
 */
export class ClusterNetwork {
  readonly #servers: tls.Server[] = []
  /** Oldest first. */
  readonly #strangers = new Set<Link>()

  constructor(
    private readonly self: Hello,
    private readonly sockets: SocketFolder | undefined,
    private credentials?: TlsCredentials,
  ) {}

  /** For new connections. Those that are open stay. */
  renew(credentials: TlsCredentials): void {
    this.credentials = credentials
    for (const server of this.#servers) server.setSecureContext(this.#tls())
  }

  async dial(address: string, expected: PeerName): Promise<SocketLink> {
    const name = certificateName(expected)
    const target = this.#locate(address)
    const socket = 'path' in target ? net.connect(target) : tls.connect({ ...target, ...this.#tls(), servername: name })
    const link = new SocketLink(socket)
    return new Promise((resolve, reject) => {
      const failed = (error: Error) =>
        reject(new BerthError('no_answer', `cannot reach ${name} at ${address}: ${messageOf(error)}`))
      this.#greet(link, failed, (peer) => {
        if (certificateName(peer) !== name) throw new Error(`${certificateName(peer)} answered instead`)
        resolve(link)
      })
    })
  }

  /** Returns the address in full: a port of 0 becomes the one that was taken. */
  async listen(address: string, accept: (link: Link, peer: Hello) => void, stranger?: ServeStranger): Promise<string> {
    const target = this.#locate(address)
    const greet = (socket: net.Socket) => {
      const link = new SocketLink(socket)
      this.#greet(link, ignore, (peer) => accept(link, peer))
    }
    if ('path' in target) {
      rmSync(target.path, { force: true })
      // Its folder keeps others out. A chmod afterwards could be turned on another file by the folder's owner.
      const umask = process.umask(0)
      const server = net.createServer(greet).listen(target)
      process.umask(umask)
      await once(server, 'listening')
      return address
    }
    const options = { ...this.#tls(), requestCert: true, rejectUnauthorized: !stranger, handshakeTimeout: HANDSHAKE_MS }
    const server = tls.createServer(options, (socket) =>
      stranger && !socket.authorized ? this.#hear(socket, stranger) : greet(socket),
    )
    this.#servers.push(server)
    await once(server.on('tlsClientError', ignore).listen(target), 'listening').catch((error) => {
      const why = hasCode(error, 'EADDRINUSE') ? 'the port is in use' : messageOf(error)
      throw new BerthError('unavailable', `cannot listen at ${address}: ${why}`)
    })
    return address.replace(/\d+$/, String((server.address() as net.AddressInfo).port))
  }

  #locate(address: string): { path: string } | { host: string; port: number } {
    const name = /^unix:([\w.-]+)$/.exec(address)?.[1]
    return name && this.sockets ? { path: this.sockets.pathOf(name) } : hostAndPort(address)
  }

  #hear(socket: tls.TLSSocket, serve: ServeStranger): void {
    const link = new SocketLink(socket, { hostile: true })
    const deadline = setTimeout(() => link.close(new Error('it took too long')), JOIN_MS)
    link.onClose = () => {
      clearTimeout(deadline)
      this.#strangers.delete(link)
    }
    // A join is quick, so it is the oldest that makes room: idle connections must not keep workers out.
    const [oldest] = this.#strangers.add(link)
    if (this.#strangers.size > STRANGERS_AT_ONCE) oldest?.close(new Error('too many are joining'))
    serve(link, new X509Certificate(this.#tls().cert).raw)
  }

  #tls() {
    if (!this.credentials) throw new BerthError('invalid_argument', 'a TCP address needs a certificate')
    return { ...this.credentials, minVersion: 'TLSv1.3', rejectUnauthorized: true } as const
  }

  /** Each end names itself. Nothing else is sent, or heard, until the kernel or a certificate bears the name out. */
  #greet(link: SocketLink, failed: (error: Error) => void, greeted: (peer: Hello) => void): void {
    const deadline = setTimeout(() => link.close(new Error('it did not answer')), HANDSHAKE_MS)
    link.onClose = (reason) => {
      clearTimeout(deadline)
      failed(reason)
    }
    link.onFrame = (frame) => {
      const peer = parse(Hello, jsonOf(frame), 'greeting', 'protocol')
      if (peer.role === this.self.role || !bearsOut(link.socket, peer)) throw new Error('it is not who it says it is')
      clearTimeout(deadline)
      if (link.socket instanceof tls.TLSSocket) link.socket.setNoDelay().setKeepAlive(true, 30 * SECOND)
      link.onFrame = ignore
      greeted(peer)
    }
    link.send(encodeFrame(FrameType.call, 0, { payload: JSON.stringify(this.self) }))
  }
}

function bearsOut(socket: net.Socket, peer: Hello): boolean {
  if (socket instanceof tls.TLSSocket) {
    const names = certificateNames(peer).map((name) => `DNS:${name}`)
    return socket.authorized && socket.getPeerCertificate().subjectaltname === names.join(', ')
  }
  return peerCredentials(socket).uid === (peer.role === 'control' ? CONTROL_UID : 0)
}

function ignore(): void {}
