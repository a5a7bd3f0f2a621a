import type { Arguments } from '../../wire/operations.ts'
import type { Stream } from '../../wire/stream.ts'
import type { Lull } from '../loop.ts'

/** What the agent does differently under gVisor and in a virtual machine. */
export interface Platform {
  /** A descriptor of the host's that must be watched anew after a restore. */
  hostFd?: number
  lull?: Lull
  /** More options for the root's overlay. */
  overlayOptions: string[]
  /** The root is mounted, and nothing of the user's has run. */
  booted(): void
  /** Freezes the user's processes. */
  hold(): void
  /** Mends what a restore has left stale, and lets them run. */
  resume(present: Arguments['assume']): void
  awaitMemoryKill(stream: Stream): Promise<void>
}
