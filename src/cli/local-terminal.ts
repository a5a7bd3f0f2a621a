import { spawnSync } from 'node:child_process'
import { writeSync } from 'node:fs'

/** Leaves the alternate screen, and undoes colours, a hidden cursor, key modes, mouse reports and bracketed paste. */
const UNDO_MODES = '\x1b7\x1b[?1049l\x1b8\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000;1002;1003;1004;1006;2004l\r\n'

export const terminalSize = () => ({ cols: process.stdout.columns || 80, rows: process.stdout.rows || 24 })

/** Hands the user's terminal to a program in a sandbox, until this is disposed of or the process ends. */
export class LocalTerminal {
  /** A program that was cut off has not put the screen back. */
  isCutOff = true
  #recentKeys = '\r'

  constructor(private readonly onResize: () => void) {
    process.stdout.on('resize', onResize)
    process.on('exit', this[Symbol.dispose])
    if (!process.stdin.isTTY) return
    process.stdin.setRawMode(true)
    // Raw mode still turns each line feed into two characters, which would misplace an editor's cursor.
    spawnSync('stty', ['-opost'], { stdio: ['inherit', 'ignore', 'ignore'] })
  }

  /** Enter, `~` and `.` leave, as in SSH, even when the other end does not answer. */
  isEscape(keys: Buffer): boolean {
    const typed = this.#recentKeys + keys.toString('latin1')
    this.#recentKeys = typed.slice(-2)
    return process.stdin.isTTY && typed.endsWith('\r~.')
  }

  readonly [Symbol.dispose] = (): void => {
    process.stdout.off('resize', this.onResize)
    process.off('exit', this[Symbol.dispose])
    try {
      if (this.isCutOff && process.stdout.isTTY) writeSync(1, UNDO_MODES)
      if (process.stdin.isTTY) process.stdin.setRawMode(false)
    } catch {
      // The terminal itself has gone.
    }
  }
}
