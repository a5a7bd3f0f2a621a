import type { Cgroup } from '../linux/cgroup.ts'
import type { ProcessIdentity } from '../linux/process-identity.ts'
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
  cgroup: Cgroup
  /** A network namespace with the guest's one link. */
  networkPath: string
  imageFile: string
  agentFolder: string
  resources: Resources
  /** The guest's end of the socket to its bridge, for a runtime that is not dialled. */
  transportFd?: number
  /** A folder that `checkpoint` filled. One that is shared stays as it is; any other is the runtime's to use up. */
  restore?: { folder: string; isShared: boolean }
}

export interface Started extends Site {
  process: ProcessIdentity
}

/** Runs guests. Every process it leaves running is in the cgroup, so killing that destroys the guest. */
export interface Runtime {
  readonly name: string
  /** Returns the PID of the process that holds the transport. It outlives the worker. */
  start(spec: GuestSpec): Promise<number>
  /**
   * Only a virtual machine has this. It has the guest run, and returns a new transport to its agent that has passed
   * every check. Throws `Unverified`.
   */
  dial?(guest: Started, deadlineMs: number): Promise<number>
  /**
   * Writes memory and disk into a folder, where they hold still until the next `dial`. Whether or not this succeeds,
   * the guest is unharmed. With a doubt, the checkpoint must not be relied on until it has been seen to restore.
   */
  checkpoint(guest: Started, into: string): Promise<{ doubt?: string }>
  /** What it said if it crashed. */
  lastWords(site: Site): string | undefined
  diskUsed(site: Site): number
}
