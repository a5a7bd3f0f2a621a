import type { Clock } from '../common/clock.ts'
import { SECOND } from '../common/limits.ts'

/** A start that takes longer is large or stuck, and holds up no other. */
const LONGEST_TURN = SECOND

/**
 * Lets only so many guests start at once, in the order they came. A start is all computing, so more at once would
 * only have every one finish last.
 */
export class StartQueue {
  readonly #waiting: (() => void)[] = []

  constructor(
    private free: number,
    private readonly clock: Pick<Clock, 'after'>,
  ) {}

  /** Waits for a turn, which lasts until it is disposed of. */
  async turn(): Promise<Disposable> {
    if (this.free > 0) this.free--
    else await new Promise<void>((resolve) => this.#waiting.push(resolve))
    let isOver = false
    const end = () => {
      if (isOver) return
      isOver = true
      cancel()
      const next = this.#waiting.shift()
      if (next) next()
      else this.free++
    }
    const cancel = this.clock.after(LONGEST_TURN, end)
    return { [Symbol.dispose]: end }
  }
}
