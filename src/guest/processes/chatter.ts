import { limits } from '../../common/limits.ts'

export const REST_MS = 1
const CLOSE_MS = 3
const STREAK = 8

/**
 * Tells when a process prints in many small pieces. Every hop pays for each piece, so its pipes are then left to fill
 * for a moment between reads. A silence or any input ends that.
 */
export class Chatter {
  #lastAt = -Infinity
  #streak = 0

  /** Returns whether to rest after this read. */
  heard(bytes: number, at: number): boolean {
    this.#streak = at - this.#lastAt < CLOSE_MS ? this.#streak + 1 : 0
    this.#lastAt = at
    return this.#streak >= STREAK && bytes < limits.recordPayload / 2
  }

  spokenTo(): void {
    this.#streak = 0
  }
}
