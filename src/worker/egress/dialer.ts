import { Resolver } from 'node:dns/promises'
import { once } from 'node:events'
import { connect, isIP, type Socket } from 'node:net'
import { unescape as decoded } from 'node:querystring'
import * as tls from 'node:tls'
import { BerthError, hasCode } from '../../common/errors.ts'
import { unbracketed } from '../../common/host-names.ts'
import { SECOND } from '../../common/limits.ts'
import type { EgressProxy } from '../../wire/cluster-calls.ts'
import type { UplinkRequest } from '../../wire/egress.ts'
import type { ClosedRanges } from './closed-ranges.ts'
import { DIAL_DEADLINE, throughHttp, throughSocks } from './proxies.ts'

interface DialerOptions {
  closed: ClosedRanges
  /** By default, those of /etc/resolv.conf. */
  dnsServers: string[]
  /** An `http:` or `socks5:` proxy that every connection goes through. */
  upstreamProxy?: URL
  trustedRoots: string[]
}

/** Makes a worker's connections and look-ups on its sandboxes' behalf. */
export class Dialer {
  /** Not the C library's: /etc/hosts and the search domains are the host's own business. */
  readonly #resolver = new Resolver({ timeout: 2 * SECOND, tries: 2 })

  constructor(private readonly options: DialerOptions) {
    if (options.dnsServers.length > 0) this.#resolver.setServers(options.dnsServers)
  }

  get trustedRoots(): string[] {
    return this.options.trustedRoots
  }

  /** Closed addresses are left out, so a sandbox cannot map the operator's network either. */
  async resolve(name: string): Promise<string[]> {
    const found = await this.#resolver.resolve4(name).catch((error) => {
      if (hasCode(error, 'ENOTFOUND', 'ENODATA')) return []
      throw error
    })
    return found.filter((address) => !this.options.closed.refusal(address))
  }

  /** `proxy` is the sandbox's own. Its owner chose its address, so that is held to the same rules. */
  async dial(target: UplinkRequest, proxy: EgressProxy | undefined): Promise<Socket> {
    const refusal = this.options.closed.refusal(target.address)
    if (refusal) throw new BerthError('permission_denied', refusal)
    if (proxy) return step(await this.#reachProxy(proxy), (socket) => throughSocks(socket, target, proxy))
    const url = this.options.upstreamProxy
    if (!url) return direct(target.address, target.port)
    const [through, usualPort] = url.protocol === 'http:' ? [throughHttp, 80] : [throughSocks, 1080]
    const login = { username: decoded(url.username), password: decoded(url.password) }
    const toProxy = await direct(unbracketed(url.hostname), Number(url.port || usualPort))
    return step(toProxy, (socket) => through(socket, target, login))
  }

  /** Past every rule, so only for a port that the operator has named. */
  dialHost(port: number): Promise<Socket> {
    return direct('127.0.0.1', port)
  }

  async #reachProxy({ host, port, tls: secure }: EgressProxy): Promise<Socket> {
    const [address] = isIP(host) ? [host] : await this.resolve(host)
    if (!address) throw new BerthError('permission_denied', `its proxy ${host} has no address that is open`)
    const socket = await this.dial({ address, port }, undefined)
    if (!secure) return socket
    const name = secure.serverName ?? host
    const identity = isIP(name) ? { host: name } : { servername: name }
    try {
      return await ready(tls.connect({ socket, ...identity, ca: secure.caCert ?? this.trustedRoots }), 'secureConnect')
    } catch (error) {
      socket.destroy()
      throw error
    }
  }
}

/** Destroys the socket if the step fails. */
async function step(socket: Socket, work: (socket: Socket) => Promise<unknown>): Promise<Socket> {
  try {
    await work(socket.on('error', () => {}))
    return socket
  } catch (error) {
    socket.destroy()
    throw error
  }
}

const ready = (socket: Socket, event: string) =>
  step(socket, () => once(socket, event, { signal: AbortSignal.timeout(DIAL_DEADLINE) }))

const direct = (host: string, port: number) =>
  ready(connect({ host, port, allowHalfOpen: true, noDelay: true, keepAlive: true }), 'connect')
