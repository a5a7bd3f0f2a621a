import { isUtf8 } from 'node:buffer'
import { randomBytes } from 'node:crypto'
import type { SandboxClient } from '../client/sandbox.ts'
import { messageOf } from '../common/errors.ts'
import { KiB, MiB } from '../common/limits.ts'

/** The most text that one answer holds. */
export const SHOWN = 32 * KiB
/** The most image bytes that one answer holds, which is under what models and stdio clients take. */
export const IMAGE_BYTES = 3 * MiB
const SHOWN_HEAD = 8 * KiB
/** At least this much of each end is kept for the file. */
const KEPT_END = 2 * MiB

export const newLogPath = () => `/tmp/output-${randomBytes(6).toString('hex')}.log`

export const isText = (bytes: Uint8Array) => isUtf8(bytes) && !bytes.includes(0)

/** Moves a position back to the start of the UTF-8 character that it is in. */
export function characterStart(bytes: Uint8Array, at: number): number {
  const start = [at, at - 1, at - 2, at - 3].find((index) => index >= 0 && (bytes[index] ?? 0) >> 6 !== 0b10)
  return start ?? at
}

/** What a command or a cell prints, in bounded memory. */
export class Output {
  readonly #buffer = Buffer.allocUnsafe(3 * KEPT_END)
  #length = 0
  #dropped = 0

  add(bytes: Uint8Array): void {
    for (let at = 0; at < bytes.length; ) {
      if (this.#length === this.#buffer.length) {
        this.#buffer.copyWithin(KEPT_END, 2 * KEPT_END)
        this.#length -= KEPT_END
        this.#dropped += KEPT_END
      }
      const piece = bytes.subarray(at, at + this.#buffer.length - this.#length)
      this.#buffer.set(piece, this.#length)
      this.#length += piece.length
      at += piece.length
    }
  }

  /** Adds text that starts and ends a line. */
  addLine(line: string): void {
    const isMidLine = this.#length > 0 && this.#buffer[this.#length - 1] !== 0x0a
    this.add(Buffer.from(`${isMidLine ? '\n' : ''}${line}\n`))
  }

  /** All of it if it is short and is text. Otherwise it is also saved in the sandbox, and a note says where. */
  async show(sandbox: SandboxClient): Promise<string> {
    const kept = this.#buffer.subarray(0, this.#length)
    if (kept.length <= SHOWN) {
      if (isText(kept)) return kept.toString()
      return `${kept}\n[This output is not all UTF-8 text, so it is not shown exactly. ${await this.#save(sandbox, kept)}]\n`
    }
    const [from, to] = [characterStart(kept, SHOWN_HEAD), characterStart(kept, kept.length - (SHOWN - SHOWN_HEAD))]
    const cut = `${to - from + this.#dropped} of ${kept.length + this.#dropped} bytes were cut here, at offset ${from}`
    return `${kept.subarray(0, from)}\n[${cut}. ${await this.#save(sandbox, kept)}]\n${kept.subarray(to)}`
  }

  async #save(sandbox: SandboxClient, kept: Buffer): Promise<string> {
    const gap = this.#dropped ? `\n[${this.#dropped} bytes were not kept]\n` : ''
    const file = Buffer.concat([kept.subarray(0, KEPT_END), Buffer.from(gap), kept.subarray(KEPT_END)])
    const advice = 'To get all of it, run it again with its output sent to a file.'
    try {
      const path = await sandbox.write(newLogPath(), file)
      if (!gap) return `All of it is in ${path}: use read_file, or grep it.`
      return `${path} has all but ${this.#dropped} bytes from the middle: use read_file, or grep it. ${advice}`
    } catch (error) {
      return `It could not be saved (${messageOf(error).slice(0, 200)}). ${advice}`
    }
  }
}
