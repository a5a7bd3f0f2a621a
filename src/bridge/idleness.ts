/**
 * Whether the agent's word that it is idle still stands. An idle guest is frozen until its next request, because
 * gVisor 20240729 polls all the time, at a few percent of a core. An agent that lies only freezes itself.
 */
export class Idleness {
  #opens = 0
  #idleAt: number | undefined
  #reportsLeft = 0

  get stands(): boolean {
    return this.#idleAt === this.#opens
  }

  /** The agent starts its count again too, at the sync. */
  restart(): void {
    this.#opens = 0
    this.#idleAt = undefined
  }

  opened(): void {
    this.#opens++
    this.#reportsLeft++
  }

  /** A report that has crossed an open is void. Returns false if there have been more reports than opens. */
  reported(opens: number): boolean {
    this.#idleAt = opens === this.#opens ? opens : undefined
    return --this.#reportsLeft >= 0
  }
}
