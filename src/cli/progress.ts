import { SECOND } from '../common/limits.ts'
import { inert } from './output.ts'

const FRAMES = '⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏'
const FRAME_MS = 100
/** Quick work shows nothing. */
const QUIET_MS = 400
const ERASE = '\r\x1b[K'

/** A line on stderr that says what is going on, for as long as it does. Only a terminal is shown it. */
export class Progress {
  readonly #began = Date.now()
  readonly #timer = process.stderr.isTTY ? setInterval(() => this.#draw(), FRAME_MS) : undefined
  #isDrawn = false

  constructor(public text: string) {}

  /** A line that stays, above the moving one. */
  keep(line: string): void {
    if (this.#timer) process.stderr.write(`${ERASE}${this.#fitted(line)}\n`)
  }

  [Symbol.dispose](): void {
    clearInterval(this.#timer)
    if (this.#isDrawn) process.stderr.write(ERASE)
  }

  #draw(): void {
    const elapsed = Date.now() - this.#began
    if (elapsed < QUIET_MS) return
    const frame = FRAMES[Math.floor(elapsed / FRAME_MS) % FRAMES.length]
    process.stderr.write(ERASE + this.#fitted(`${frame} ${Math.floor(elapsed / SECOND)}s ${this.text}`))
    this.#isDrawn = true
  }

  /** A line that wrapped could not be erased. */
  #fitted(line: string): string {
    return Bun.sliceAnsi(inert(line), 0, (process.stderr.columns || 80) - 1, '…')
  }
}

export async function withProgress<T>(text: string, work: Promise<T>): Promise<T> {
  using _ = new Progress(text)
  return await work
}
