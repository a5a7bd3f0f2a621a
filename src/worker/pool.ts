import type { Cancel, Clock } from '../common/clock.ts'
import { MINUTE, MiB, SECOND } from '../common/limits.ts'
import type { Blueprint } from '../wire/cluster-calls.ts'

/** A new sandbox's first commands come at once, and should have the machine to themselves. */
const QUIET = 250
/** A template's guests are kept this long after the last create from it. */
const KEPT = 15 * MINUTE
const AFTER_FAILURE = 10 * SECOND
/** For a template whose guests have not been weighed yet. */
const USUAL_BYTES = 32 * MiB

export interface PoolSettings {
  /** Guests for each template. */
  size: number
  /** For all of them together. */
  bytes: number
}

export interface Pooled {
  readonly bytes: number
  isAlive(): boolean
  /** Never fails. */
  destroy(): Promise<void>
}

interface Shelf<Guest> {
  blueprint: Blueprint
  guests: Guest[]
  bytesEach: number
  wantedAt: number
  notBefore: number
}

const keyOf = ({ image, resources: { cpus, memoryMiB, diskMiB }, snapshot }: Blueprint) =>
  [image, cpus, memoryMiB, diskMiB, snapshot?.id, snapshot?.digest].join()

/** Guests that are started ahead of need, one at a time and only while no real launch is under way. */
export class Pool<Guest extends Pooled> {
  /** The most recently wanted comes last. */
  readonly #shelves = new Map<string, Shelf<Guest>>()
  readonly #chores = new Set<Promise<unknown>>()
  #launches = 0
  #isWarming = false
  #isClosed = false
  #cancelTending: Cancel | undefined

  constructor(
    private readonly settings: PoolSettings,
    private readonly clock: Clock,
    private readonly warm: (blueprint: Blueprint) => Promise<Guest>,
  ) {}

  get count(): number {
    return this.#shelves.values().reduce((sum, { guests }) => sum + guests.length, 0)
  }

  /** Has guests kept for it, without putting it ahead of the templates in use. */
  keep(blueprint: Blueprint): void {
    this.#shelfFor(blueprint).wantedAt = this.clock.uptime()
    if (!this.#cancelTending) this.#tendIn(QUIET)
  }

  /** A guest that nobody else can get, if one is ready. Either way, more are made. */
  take(blueprint: Blueprint): Guest | undefined {
    const [key, shelf] = [keyOf(blueprint), this.#shelfFor(blueprint)]
    this.#shelves.delete(key)
    this.#shelves.set(key, Object.assign(shelf, { wantedAt: this.clock.uptime() }))
    this.#tendIn(QUIET)
    for (let guest = shelf.guests.shift(); guest; guest = shelf.guests.shift()) {
      if (guest.isAlive()) return guest
      this.#track(guest.destroy())
    }
    return undefined
  }

  /** Starts nothing until `launch` has settled. */
  async standAside<T>(launch: () => Promise<T>): Promise<T> {
    this.#launches++
    try {
      return await launch()
    } finally {
      this.#launches--
      this.#tendIn(QUIET)
    }
  }

  /** Gives back all of its memory. */
  async empty(): Promise<void> {
    for (const shelf of this.#shelves.values()) this.#trim(shelf, 0)
    while (this.#chores.size > 0) await Promise.all(this.#chores)
  }

  close(): Promise<void> {
    this.#isClosed = true
    this.#cancelTending?.()
    return this.empty()
  }

  #shelfFor(blueprint: Blueprint): Shelf<Guest> {
    const empty = () => ({ blueprint, guests: [], bytesEach: USUAL_BYTES, wantedAt: 0, notBefore: 0 })
    return this.#shelves.getOrInsertComputed(keyOf(blueprint), empty)
  }

  #tendIn(ms: number): void {
    this.#cancelTending?.()
    if (!this.#isClosed) this.#cancelTending = this.clock.after(ms, () => this.#tend())
  }

  /** Shares the budget out, a guest for each template at a time, and starts on the first that is missing. */
  #tend(): void {
    this.#cancelTending = undefined
    const now = this.clock.uptime()
    const shares = new Map([...this.#shelves.values()].reverse().map((shelf) => [shelf, 0]))
    let [room, missing] = [this.settings.bytes, undefined as Shelf<Guest> | undefined]
    for (let round = 1; round <= this.settings.size; round++) {
      for (const [shelf, share] of shares) {
        if (shelf.bytesEach > room || now - shelf.wantedAt > KEPT) continue
        room -= shelf.bytesEach
        shares.set(shelf, share + 1)
        if (shelf.guests.length <= share && now >= shelf.notBefore) missing ??= shelf
      }
    }
    for (const [shelf, share] of shares) {
      this.#trim(shelf, share)
      if (now - shelf.wantedAt > KEPT && !this.#isWarming) this.#shelves.delete(keyOf(shelf.blueprint))
    }
    // The start that is under way tends again when it ends.
    if (this.#isWarming) return
    if (missing && this.#launches === 0) this.#track(this.#add(missing))
    else if (this.#shelves.size > 0) this.#tendIn(AFTER_FAILURE)
  }

  async #add(shelf: Shelf<Guest>): Promise<void> {
    this.#isWarming = true
    try {
      const guest = await this.warm(shelf.blueprint)
      shelf.guests.push(guest)
      shelf.bytesEach = Math.max(guest.bytes, ...shelf.guests.map(({ bytes }) => bytes))
    } catch {
      shelf.notBefore = this.clock.uptime() + AFTER_FAILURE
    }
    this.#isWarming = false
    if (this.#isClosed) this.#trim(shelf, 0)
    else if (!this.#cancelTending) this.#tend()
  }

  #trim(shelf: Shelf<Guest>, count: number): void {
    for (const guest of shelf.guests.splice(count)) this.#track(guest.destroy())
  }

  #track(chore: Promise<unknown>): void {
    const tracked = chore.finally(() => this.#chores.delete(tracked))
    this.#chores.add(tracked)
  }
}
