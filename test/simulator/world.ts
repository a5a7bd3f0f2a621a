import type { Cancel, Clock } from '../../src/common/clock.ts'
import { Random } from './random.ts'

/** The wall-clock time at which every run starts. */
export const EPOCH = 1_800_000_000_000

interface Event {
  at: number
  run: (() => void) | undefined
}

export interface Violation {
  rule: string
  detail: string
}

/** A tick runs only once no promise job is left, so each event's consequences are complete before the next. */
const settled = () => new Promise((resolve) => process.nextTick(resolve))

/** True time, the events to come, and what has happened. */
export class World {
  now = 0
  readonly random: Random
  readonly trace: string[] = []
  violation: Violation | undefined
  /** The latest first. */
  readonly #events: Event[] = []

  constructor(seed: number) {
    this.random = new Random(seed)
  }

  after(ms: number, run: () => void): Cancel {
    const event: Event = { at: this.now + Math.max(0, ms), run }
    let index = this.#events.length
    while (index > 0 && (this.#events[index - 1] as Event).at <= event.at) index--
    this.#events.splice(index, 0, event)
    return () => {
      event.run = undefined
    }
  }

  readonly sleep = (ms: number) => new Promise<void>((resolve) => this.after(ms, resolve))

  note(line: string): void {
    this.trace.push(`${this.now.toFixed(2).padStart(10)} ${line}`)
  }

  /** The first broken rule ends the run. */
  check(holds: unknown, rule: string, detail: string): void {
    if (holds || this.violation) return
    this.violation = { rule, detail }
    this.note(`VIOLATION of "${rule}": ${detail}`)
  }

  /** Runs events until `story` is over or a rule is broken. */
  async run(story: () => Promise<unknown>, limitMs: number): Promise<void> {
    let over = false
    const threw = (error: unknown) => this.check(false, 'nothing throws', String((error as Error).stack))
    await settled()
    story().then(() => {
      over = true
    }, threw)
    for (await settled(); !over && !this.violation; await settled()) {
      let event = this.#events.pop()
      while (event && !event.run) event = this.#events.pop()
      if (!event?.run || event.at > limitMs) return this.check(false, 'everything comes to rest', 'the run is stuck')
      this.now = event.at
      try {
        event.run()
      } catch (error) {
        threw(error)
      }
    }
  }
}

/** How one machine's clocks are wrong. */
export interface Drift {
  /** Of its uptime and timers, against true time. */
  rate: number
  /** Of its wall clock. */
  skew: number
}

/** Code runs only from its process's events. So one that is killed simply never continues, wherever it was. */
export class Process implements Clock {
  isAlive = true
  readonly onExit = new Set<() => void>()
  #held: (() => void)[] | undefined

  constructor(
    readonly world: World,
    readonly name: string,
    readonly drift: Drift = { rate: 1, skew: 0 },
  ) {}

  get isStopped(): boolean {
    return this.#held !== undefined
  }

  now(): number {
    return EPOCH + this.world.now + this.drift.skew
  }

  uptime(): number {
    return this.world.now * this.drift.rate
  }

  after(ms: number, run: () => void): Cancel {
    let cancelled = false
    const fire = () => {
      if (cancelled || !this.isAlive) return
      if (this.#held) this.#held.push(fire)
      else run()
    }
    const cancel = this.world.after(ms / this.drift.rate, fire)
    return () => {
      cancelled = true
      cancel()
    }
  }

  stop(): void {
    this.#held ??= []
  }

  continue(): void {
    for (const fire of this.#held ?? []) this.world.after(0, fire)
    this.#held = undefined
  }

  kill(): void {
    if (!this.isAlive) return
    this.isAlive = false
    for (const exit of [...this.onExit]) exit()
  }
}
