import { GATEWAY_ADDRESS, type UplinkRequest } from '../../wire/egress.ts'
import type { GuestNetwork, WaysOut } from '../host.ts'
import type { Dialer } from './dialer.ts'
import { serveUplink } from './uplink-server.ts'

/** One gateway's way out, through this worker. Its connections end with the worker process. */
export class LocalNetwork implements GuestNetwork {
  #ways: WaysOut = {}
  #serving: Promise<() => void> | undefined

  constructor(
    private readonly dialer: Dialer,
    private readonly jail: string,
    private readonly bridgePid: () => number | undefined,
  ) {}

  get trustedRoots(): string[] {
    return this.dialer.trustedRoots
  }

  resolve(name: string): Promise<string[]> {
    return this.dialer.resolve(name)
  }

  async open(ways: WaysOut): Promise<void> {
    this.#ways = ways
    this.#serving ??= serveUplink(this.jail, this.bridgePid(), (request) => this.#dial(request))
    await this.#serving
  }

  close(): void {
    this.#serving?.then((stop) => stop()).catch(() => {})
    this.#serving = undefined
  }

  #dial(target: UplinkRequest) {
    const { proxy, hostPort } = this.#ways
    const isForHost = target.address === GATEWAY_ADDRESS && target.port === hostPort
    return isForHost ? this.dialer.dialHost(hostPort) : this.dialer.dial(target, proxy)
  }
}
