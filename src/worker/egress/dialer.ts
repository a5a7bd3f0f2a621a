import { Resolver } from 'node:dns/promises'
import { once } from 'node:events'
import { request } from 'node:http'
import { connect, isIP, type Socket } from 'node:net'
import * as tls from 'node:tls'
import { SocksClient } from 'socks'
import { BerthError, hasCode } from '../../common/errors.ts'
import { SECOND } from '../../common/limits.ts'
import type { EgressProxy } from '../../wire/cluster-calls.ts'
import type { UplinkRequest } from '../../wire/egress.ts'
import type { ClosedRanges } from './closed-ranges.ts'

const DIAL_DEADLINE = 20 * SECOND

export interface DialerOptions {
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
    if (proxy) return throughSocks(await this.#reachProxy(proxy), target, proxy)
    const { upstreamProxy } = this.options
    if (!upstreamProxy) return direct(target.address, target.port)
    const [username, password] = [upstreamProxy.username, upstreamProxy.password].map(decodeURIComponent)
    const socket = await direct(upstreamProxy.hostname.replace(/^\[|\]$/g, ''), Number(upstreamProxy.port || 80))
    return (upstreamProxy.protocol === 'http:' ? throughHttp : throughSocks)(socket, target, { username, password })
  }

  async #reachProxy({ host, port, tls: secure }: EgressProxy): Promise<Socket> {
    const [address] = isIP(host) ? [host] : await this.resolve(host)
    if (!address) throw new BerthError('permission_denied', `its proxy ${host} has no address that is open`)
    const socket = await this.dial({ address, port }, undefined)
    if (!secure) return socket
    const name = secure.serverName ?? host
    const identity = isIP(name) ? { host: name } : { servername: name }
    return ready(tls.connect({ socket, ...identity, ca: secure.caCert ?? this.trustedRoots }), 'secureConnect')
  }
}

type Login = { username?: string; password?: string }

/** Destroys the socket if the step fails or takes too long. */
async function step<T>(socket: Socket, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
  try {
    socket.on('error', () => {})
    return await work(AbortSignal.timeout(DIAL_DEADLINE))
  } catch (error) {
    socket.destroy()
    throw error
  }
}

const ready = (socket: Socket, event: string) =>
  step(socket, (signal) => once(socket, event, { signal }).then(() => socket))

const direct = (host: string, port: number) =>
  ready(connect({ host, port, allowHalfOpen: true, noDelay: true, keepAlive: true }), 'connect')

const throughSocks = (socket: Socket, { address, port }: UplinkRequest, { username, password }: Login) =>
  step(socket, async () => {
    const proxy = {
      host: 'proxy',
      port: 1,
      type: 5,
      userId: username || undefined,
      password: password || undefined,
    } as const
    const destination = { host: address, port }
    return (
      await SocksClient.createConnection({
        command: 'connect',
        existing_socket: socket,
        proxy,
        destination,
        timeout: DIAL_DEADLINE,
      })
    ).socket
  })

const throughHttp = (socket: Socket, { address, port }: UplinkRequest, { username, password }: Login) =>
  step(socket, async (signal) => {
    const path = `${address}:${port}`
    const login = username && {
      'proxy-authorization': `Basic ${Buffer.from(`${username}:${password}`).toString('base64')}`,
    }
    const tunnel = request({
      createConnection: () => socket,
      method: 'CONNECT',
      path,
      headers: { host: path, ...login },
    })
    const [answer, , early] = await once(tunnel.end(), 'connect', { signal })
    if (answer.statusCode !== 200) throw new Error(`the proxy answered ${answer.statusCode}`)
    socket.unshift(early)
    return socket
  })
