import { constants, openSync } from 'node:fs'
import { readSome } from '../../linux/descriptors.ts'
import { O_CLOEXEC } from '../../linux/libc.ts'
import type { Stream } from '../../wire/stream.ts'
import { whileReadable } from '../loop.ts'
import { beforeReaping } from '../processes/children.ts'
import { scratch } from '../scratch.ts'

/** Follows the kernel's log for the victims of its out-of-memory killer. */
export class MemoryKills {
  #next = Promise.withResolvers<void>()

  constructor(onKill: (pid: number) => void) {
    const log = openSync('/dev/kmsg', constants.O_RDONLY | constants.O_NONBLOCK | O_CLOEXEC)
    const read = () => {
      for (let length = readSome(log, scratch); length > 0; length = readSome(log, scratch)) {
        const pid = /^[^;]*;Out of memory: Killed process (\d+)/.exec(scratch.toString('latin1', 0, length))?.[1]
        if (!pid) continue
        onKill(Number(pid))
        this.#next.resolve()
      }
    }
    whileReadable(log, read)
    // Once a victim is reaped, its group and its command can no longer be told.
    beforeReaping(read)
  }

  /** Kills that nobody was waiting for count, once. */
  async next(stream: Stream): Promise<void> {
    await this.#next.promise
    if (!stream.isAborted) this.#next = Promise.withResolvers()
  }
}
