import type { Cancel, Clock } from '../../src/common/clock.ts'

/** Time that passes only when told to. */
export class ManualClock implements Clock {
  #time = 0
  readonly #timers = new Set<{ due: number; run: () => void }>()

  now = () => this.#time
  uptime = () => this.#time

  after(ms: number, run: () => void): Cancel {
    const timer = { due: this.#time + ms, run }
    this.#timers.add(timer)
    return () => void this.#timers.delete(timer)
  }

  advance(ms: number): void {
    const end = this.#time + ms
    for (;;) {
      const [next] = [...this.#timers].filter(({ due }) => due <= end).sort((a, b) => a.due - b.due)
      if (!next) break
      this.#timers.delete(next)
      this.#time = Math.max(this.#time, next.due)
      next.run()
    }
    this.#time = end
  }

  /** As when the machine is suspended: the time passes, and no timer counts it. */
  suspend(ms: number): void {
    this.#time += ms
    for (const timer of this.#timers) timer.due += ms
  }
}
