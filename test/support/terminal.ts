import type { CommandHandle, Sandbox } from 'e2b'
import { until } from './until.ts'

/** A user at a terminal, who types and waits for what it shows. */
export class Terminal {
  #unread = ''
  #handle: CommandHandle | undefined

  private constructor(private readonly sandbox: Sandbox) {}

  static async open(sandbox: Sandbox, size = { cols: 100, rows: 30 }): Promise<Terminal> {
    const terminal = new Terminal(sandbox)
    const onData = (bytes: Uint8Array) => {
      terminal.#unread += Buffer.from(bytes).toString('latin1')
    }
    terminal.#handle = await sandbox.pty.create({ ...size, onData, timeoutMs: 0 })
    await terminal.prompt()
    return terminal
  }

  get handle(): CommandHandle {
    return this.#handle as CommandHandle
  }

  type(keys: string): Promise<void> {
    return this.sandbox.pty.sendInput(this.handle.pid, Buffer.from(keys))
  }

  /** Waits for the pattern, and returns all that was shown up to its end. */
  async shows(pattern: RegExp): Promise<string> {
    const match = await until(() => pattern.exec(this.#unread), { ms: 30_000 }).catch(() => {
      throw new Error(`the terminal never showed ${pattern}: ${JSON.stringify(this.#unread.slice(-2000))}`)
    })
    const shown = this.#unread.slice(0, match.index + match[0].length)
    this.#unread = this.#unread.slice(shown.length)
    return Bun.stripANSI(shown)
  }

  prompt(): Promise<string> {
    return this.shows(/@berth\S*[$#] /)
  }

  /** Enters a line, and returns what is shown up to the next prompt. */
  async run(line: string): Promise<string> {
    await this.type(`${line}\r`)
    // Past the line's echo, and any prompt that a resize drew again.
    await this.shows(/\n/)
    return this.prompt()
  }
}
