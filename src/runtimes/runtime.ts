import type { Resources } from '../wire/cluster-calls.ts'

/** One runtime process's surroundings. The worker makes and removes them. */
export interface Site {
  /** Unique on the machine. */
  name: string
  /** Private to this generation. */
  folder: string
  /** The folder that holds the runtime's programs. */
  build: string
}

export interface GuestSpec extends Site {
  cgroupPath: string
  /** A network namespace whose `eth0` becomes the guest's. */
  networkPath: string
  imageFile: string
  agentFolder: string
  resources: Resources
  /** The guest's end of the socket to its bridge. */
  transportFd: number
  /** A folder that `checkpoint` filled. */
  restoreFrom?: string
}

/** Runs guests. Every process it leaves running is in the cgroup, so killing that destroys the guest. */
export interface Runtime {
  readonly name: string
  /** Returns the PID of the process that holds the transport. It outlives the worker. */
  start(spec: GuestSpec): Promise<number>
  /**
   * Writes memory and disk into a folder. The guest runs on afterwards, whether or not this succeeds.
   * With a doubt, the checkpoint must not be relied on until it has been seen to restore.
   */
  checkpoint(site: Site, into: string): Promise<{ doubt: string | undefined }>
  /** What it said if it crashed. */
  lastWords(site: Site): string | undefined
  diskUsed(site: Site): number
}
