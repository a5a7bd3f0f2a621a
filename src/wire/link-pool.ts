import type { WorkerId } from '../identity/execution.ts'
import type { Link } from './link.ts'

export interface WorkerAddress {
  worker: WorkerId
  address: string
}

/** Resolves only once the peer has proved to be that worker. An address alone authorizes nothing. */
export type DialWorker = (target: WorkerAddress) => Promise<Link>

const keyOf = ({ worker, address }: WorkerAddress) => `${worker} ${address}`

/** Keeps one link to each worker, wrapped as its user likes, and dials again once it has closed. */
export class LinkPool<Peer extends { closed(reason: Error): void }> {
  readonly #ready = new Map<string, Peer>()
  readonly #dialling = new Map<string, Promise<Peer>>()

  constructor(
    private readonly dial: DialWorker,
    private readonly wrap: (link: Link) => Peer,
  ) {}

  peek(target: WorkerAddress): Peer | undefined {
    return this.#ready.get(keyOf(target))
  }

  async get(target: WorkerAddress): Promise<Peer> {
    const key = keyOf(target)
    const known = this.#ready.get(key) ?? this.#dialling.get(key)
    if (known) return known
    const dialling = this.#connect(key, target).finally(() => this.#dialling.delete(key))
    this.#dialling.set(key, dialling)
    return dialling
  }

  async #connect(key: string, target: WorkerAddress): Promise<Peer> {
    const link = await this.dial(target)
    const peer = this.wrap(link)
    this.#ready.set(key, peer)
    link.onClose = (reason) => {
      this.#ready.delete(key)
      peer.closed(reason)
    }
    return peer
  }
}
