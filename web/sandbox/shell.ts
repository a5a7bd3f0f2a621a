import { FitAddon } from '@xterm/addon-fit'
import { Terminal } from '@xterm/xterm'
import type { BerthClient } from '../../src/client/client.ts'
import { type ProcessRequest, RemoteProcess } from '../../src/client/process.ts'
import { hasCode, messageOf } from '../../src/common/errors.ts'
import { requireRunning } from './guest.ts'
import { terminalLook } from './terminal-look.ts'

const UNSENT_AT_MOST = 10_000
const HYPERLINK = 8

export type ShellStatus =
  | { name: 'unopened' | 'opening' | 'open' }
  /** The connection has gone, and the process may still be there. */
  | { name: 'detached'; pid: number }
  | { name: 'ended'; why: string }

/** A sandbox's shell and its screen. It outlives the views that show it. */
export class Shell {
  static readonly #all = new Map<string, Shell>()

  readonly screen = new Terminal(terminalLook)
  status: ShellStatus = { name: 'unopened' }
  onChange = () => {}
  readonly #fit = new FitAddon()
  readonly #element = document.createElement('div')
  #process: RemoteProcess | undefined
  #unsent = 0
  #isUsed = false
  #isClosed = false

  static find = (sandbox: string) => Shell.#all.get(sandbox)
  static of = (client: BerthClient, sandbox: string) => Shell.find(sandbox) ?? new Shell(client, sandbox)

  /** Looking through many sandboxes must not leave a shell in each. */
  static closeIfUnused(sandbox: string): void {
    const shell = Shell.find(sandbox)
    if (shell && !shell.#isUsed) shell.close()
  }

  static closeAll(): void {
    for (const shell of Shell.#all.values()) shell.close()
  }

  private constructor(
    private readonly client: BerthClient,
    private readonly sandbox: string,
  ) {
    Shell.#all.set(sandbox, this)
    const { screen } = this
    screen.loadAddon(this.#fit)
    // A link could show one address and lead to another. Its label stays as plain text.
    screen.parser.registerOscHandler(HYPERLINK, () => true)
    screen.onData((text) => this.#send(new TextEncoder().encode(text)))
    screen.onBinary((text) => this.#send(Uint8Array.from(text, (character) => character.charCodeAt(0))))
    screen.onResize(({ cols, rows }) => this.#process?.resize(cols, rows))
  }

  /** Shows the screen in `frame`, and keeps it that size. Returns how to stop. */
  showIn(frame: HTMLElement): () => void {
    frame.append(this.#element)
    if (!this.screen.element) this.screen.open(this.#element)
    this.#fit.fit()
    const observer = new ResizeObserver(() => this.#fit.fit())
    observer.observe(frame)
    return () => observer.disconnect()
  }

  start(): Promise<void> {
    const terminal = { cols: this.screen.cols, rows: this.screen.rows }
    const env = { TERM: 'xterm-256color', COLORTERM: 'truecolor' }
    return this.#run({ type: 'start', command: ['/bin/bash', '-l'], env, terminal })
  }

  attach(pid: number): Promise<void> {
    return this.#run({ type: 'attach', pid, terminal: true }, pid)
  }

  close(): void {
    this.#isClosed = true
    Shell.#all.delete(this.sandbox)
    this.#process?.close()
    this.screen.dispose()
  }

  async #run(request: ProcessRequest, knownPid?: number): Promise<void> {
    let pid = knownPid
    this.#become({ name: 'opening' })
    try {
      await requireRunning(this.client, this.sandbox)
      if (this.#isClosed) return
      // Attaching replays what the shell has printed.
      this.screen.reset()
      const print = (bytes: Uint8Array) => new Promise<void>((resolve) => this.screen.write(bytes, resolve))
      const process = new RemoteProcess(this.client, this.sandbox, request, print)
      this.#process = process
      if (request.type === 'attach') process.resize(this.screen.cols, this.screen.rows)
      pid = await process.started
      this.#become({ name: 'open' })
      const exit = await process.exited
      const how = 'code' in exit ? `exited with code ${exit.code}` : `was ended by signal ${exit.signal}`
      this.#become({ name: 'ended', why: `the shell ${how}` })
    } catch (error) {
      const isGone = hasCode(error, 'not_found', 'outcome_unknown')
      this.#become(pid && !isGone ? { name: 'detached', pid } : { name: 'ended', why: messageOf(error) })
    } finally {
      this.#process = undefined
    }
  }

  #send(bytes: Uint8Array<ArrayBuffer>): void {
    this.#isUsed = true
    // The terminal answers a program's queries by itself, and one that never reads could ask without end.
    if (!this.#process || this.#unsent >= UNSENT_AT_MOST) return
    this.#unsent++
    void this.#process.write(bytes).finally(() => this.#unsent--)
  }

  #become(status: ShellStatus): void {
    this.status = status
    this.onChange()
  }
}
