import type { EgressProxy } from '../../wire/cluster-calls.ts'
import type { GuestNetwork } from '../host.ts'
import type { Dialer } from './dialer.ts'
import { serveUplink } from './uplink-server.ts'

/** One gateway's way out, through this worker. Its connections end with the worker process. */
export class LocalNetwork implements GuestNetwork {
  #proxy: EgressProxy | undefined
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

  async open(proxy: EgressProxy | undefined): Promise<void> {
    this.#proxy = proxy
    this.#serving ??= serveUplink(this.jail, this.bridgePid(), (request) => this.dialer.dial(request, this.#proxy))
    await this.#serving
  }

  close(): void {
    this.#serving?.then((stop) => stop()).catch(() => {})
    this.#serving = undefined
  }
}
