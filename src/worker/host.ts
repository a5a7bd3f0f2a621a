import type { Activation, Launch, Needs, Offer, Resident, Sample, Warmth } from '../wire/cluster-calls.ts'
import type { Link } from '../wire/link.ts'
import type { Stream } from '../wire/stream.ts'

export interface SaveRequest {
  snapshot: string
  /** The snapshot whose chunks may be reused. */
  previous: string | undefined
  /** If given, the snapshot holds only the disk that this stream exports. */
  exportDisk: (() => Stream) | undefined
}

export type WaysOut = Pick<Activation['network'], 'proxy' | 'hostPort'>

/** What a worker does outside on a gateway's behalf. */
export interface GuestNetwork {
  /** From now on the gateway can ask for connections, which go through the proxy if there is one. */
  open(ways: WaysOut): Promise<void>
  resolve(name: string): Promise<string[]>
  readonly trustedRoots: string[]
}

/** One generation's processes: the runtime, and its bridge. */
export interface Guest {
  readonly network: GuestNetwork
  readonly needs: Needs
  /** If so it has a kernel of its own, saving its memory cuts its transport, and a new bridge can dial another. */
  readonly isVirtualMachine: boolean
  /** It comes from the pool, and has its root already. */
  readonly isWarm?: boolean
  /** A new connection to the bridge, once all checks of bridge and transport have passed. */
  connect(): Promise<Link>
  /** Those checks again. Throws `Unverified`. */
  verify(): void
  /** Writes the saved disk, if it was launched from one, to the stream that boots it. */
  sendDisk(stream: Stream): Promise<void>
  /** Returns the snapshot's digest once it is durable. Asked again, it returns the same. */
  save(request: SaveRequest): Promise<string>
  freeze(): void
  killBridge(): void
  /** Why the runtime process is gone, if it is. */
  death(): string | undefined
  /** Starts enforcing its memory limit and sampling its usage. */
  supervise(supervisor: Supervisor): void
  samples(): Sample[]
  /** Stops it at once, which fails whatever is under way. */
  kill(): void
}

export interface Supervisor {
  /** Asks the agent to kill something. */
  relieveMemory(): Promise<unknown>
  /** The guest cannot go on. */
  condemn(reason: string): void
}

/** The machine, as the sandbox manager sees it. Guests outlive the worker process. */
export interface Host {
  readonly offer: Offer
  start(launch: Launch): Promise<Guest>
  /** Asks for guests to be started ahead of need. */
  keepWarm?(warmth: Warmth): void
  /** Removes the leftovers of every generation but these, and returns the guests of those that it finds. */
  adopt(wanted: Resident[]): Promise<Map<string, Guest>>
  destroy(resident: Resident): Promise<void>
}
