import { closeSync } from 'node:fs'
import type { Cancel } from '../../common/clock.ts'
import { BerthError } from '../../common/errors.ts'
import { KiB, limits } from '../../common/limits.ts'
import { bytesWaiting, readSome, USUAL_PIPE, WOULD_BLOCK, widenPipe } from '../../linux/descriptors.ts'
import { allProcesses } from '../../linux/process-identity.ts'
import { asUser, type ExitStatus, type Program, SIGKILL, SIGWINCH, signal } from '../../linux/spawn.ts'
import { setTerminalSize } from '../../linux/terminal.ts'
import type { Arguments, TerminalSize } from '../../wire/operations.ts'
import { Kind } from '../../wire/stream.ts'
import * as loop from '../loop.ts'
import { scratch } from '../scratch.ts'
import type { User } from '../users.ts'
import { Writer } from '../writer.ts'
import { Chatter, REST_MS } from './chatter.ts'
import { signalTree, startChild } from './children.ts'
import { Output } from './output.ts'
import { closeAgentEnds, pipes, type Stdio, terminal } from './stdio.ts'

/** How long after an exit a child that still holds the pipes, such as `tee`, has to add its last words. */
const LINGER_MS = 200
/** More than a terminal can hold, which it will not say. */
const TERMINAL_BUFFER = 512 * KiB

/** A command or terminal that a caller started. */
export class RunningProcess {
  readonly pid: number
  readonly output = new Output(loop, (flowing) => this.#setFlowing(flowing))
  /** Why the agent killed it, if it did. */
  cause: string | undefined

  readonly #stdio: Stdio
  readonly #chatter = new Chatter()
  readonly #widened = new Set<number>()
  #flowing = false
  #resting = false
  #input: Writer | undefined
  #status: ExitStatus | undefined
  #timedOut = false
  #finished = false
  #cancelTimer: Cancel | undefined

  constructor(
    readonly request: Arguments['startProcess'],
    program: Omit<Program, 'stdio'>,
    user: User,
    private readonly onFinish: (observed: boolean) => void,
  ) {
    ;[this.#stdio, this.pid] = asUser({ ...user }, () => {
      const stdio = request.terminal ? terminal(request.terminal) : pipes(request.stdin)
      try {
        return [stdio, startChild({ ...program, stdio: stdio.child }, (status) => this.#exited(status))] as const
      } catch (error) {
        closeAgentEnds(stdio)
        throw error
      } finally {
        for (const fd of stdio.childOnly) closeSync(fd)
      }
    })
    if (this.#stdio.input !== undefined) this.#input = new Writer(this.#stdio.input)
    this.#setFlowing(true)
    if (request.timeoutMs) this.#cancelTimer = loop.after(request.timeoutMs, () => this.#timeOut())
  }

  get isAlive(): boolean {
    return !this.#status
  }

  /** Resolves once the process's input has taken the bytes. */
  write(kind: Kind, bytes: Buffer): Promise<void> {
    if ((kind === Kind.terminal) !== Boolean(this.request.terminal)) {
      throw new BerthError('invalid_argument', `process ${this.pid} has ${this.request.terminal ? 'a' : 'no'} terminal`)
    }
    this.#chatter.spokenTo()
    const closed = () => new BerthError('wrong_state', `the stdin of process ${this.pid} is closed, or was not enabled`)
    return new Promise((resolve, reject) => {
      if (!this.#input) throw closed()
      this.#widenFor(this.#stdio.input, bytes.length)
      this.#input.write(bytes, (written) => (written ? resolve() : reject(closed())))
    })
  }

  /** Takes effect after the input that was sent before it. */
  closeInput(): void {
    if (this.request.terminal) throw new BerthError('invalid_argument', 'a terminal has no stdin to close; send Ctrl-D')
    this.#input?.write(Buffer.alloc(0), () => this.#dropInput())
  }

  resize(size: TerminalSize): void {
    const master = this.#stdio.input
    if (!this.request.terminal) throw new BerthError('invalid_argument', `process ${this.pid} has no terminal`)
    if (master === undefined) return
    setTerminalSize(master, size)
    // Older gVisor does not send this itself.
    const groups = allProcesses().flatMap(({ session, group }) => (session === this.pid ? group : []))
    for (const group of new Set(groups)) signal(-group, SIGWINCH)
  }

  #timeOut(): void {
    this.#timedOut = true
    signalTree(this.pid, SIGKILL)
  }

  #setFlowing(flowing: boolean, resting = this.#resting): void {
    ;[this.#flowing, this.#resting] = [flowing, resting]
    for (const fd of this.#stdio.outputs.keys())
      loop.whileReadable(fd, flowing && !resting ? () => this.#readAndPace(fd) : undefined)
  }

  #readAndPace(fd: number): void {
    const length = this.#read(fd)
    // A terminal holds too little to be left.
    if (length <= 0 || this.request.terminal) return
    this.#widenFor(fd, length)
    if (!this.#chatter.heard(length, loop.runningTime())) return
    // Or the other pipe's turn would never come.
    if (this.#flowing) for (const other of this.#stdio.outputs.keys()) if (other !== fd) this.#read(other)
    this.#setFlowing(this.#flowing, true)
    loop.after(REST_MS, () => this.#setFlowing(this.#flowing, false))
  }

  /** A pipe that carries much gets room for a whole record. */
  #widenFor(fd: number | undefined, bytes: number): void {
    if (fd === undefined || bytes <= USUAL_PIPE / 2 || this.#widened.has(fd)) return
    this.#widened.add(fd)
    widenPipe(fd, limits.recordPayload)
  }

  /** After the exit, output is read and dropped: closing the pipe would kill a background child that prints. */
  #read(fd: number): number {
    const kind = this.#stdio.outputs.get(fd)
    if (kind === undefined) return 0
    const length = readSome(fd, scratch)
    if (length === 0) this.#closeOutput(fd)
    else if (length !== WOULD_BLOCK && !this.#finished) this.output.append(kind, scratch.subarray(0, length))
    return length
  }

  #closeOutput(fd: number): void {
    loop.whileReadable(fd, undefined)
    this.#stdio.outputs.delete(fd)
    if (fd === this.#stdio.input) this.#dropInput()
    else closeSync(fd)
    if (this.#stdio.outputs.size === 0) this.#finish()
  }

  #dropInput(): void {
    const [fd, writer] = [this.#stdio.input, this.#input]
    this.#stdio.input = this.#input = undefined
    writer?.discard()
    if (fd !== undefined) closeSync(fd)
  }

  #exited(status: ExitStatus): void {
    this.#status = status
    this.#cancelTimer?.()
    if (this.#stdio.outputs.size === 0) this.#finish()
    else this.#cancelTimer = loop.after(this.request.terminal ? 0 : LINGER_MS, () => this.#finish())
  }

  #finish(): void {
    const status = this.#status
    if (!status || this.#finished) return
    this.#cancelTimer?.()
    for (const fd of this.#stdio.outputs.keys()) this.#drain(fd)
    if (this.#finished) return
    this.#finished = true
    this.onFinish(this.output.hasReaders)
    this.output.finish('code' in status ? status : { ...status, cause: this.cause, timedOut: this.#timedOut })
    if (this.request.terminal && this.#stdio.input !== undefined) this.#closeOutput(this.#stdio.input)
    this.#dropInput()
  }

  /** Takes what was written before now, whatever the readers' credit, without chasing a child that keeps writing. */
  #drain(fd: number): void {
    for (let left = this.request.terminal ? TERMINAL_BUFFER : bytesWaiting(fd); left > 0; ) {
      const length = this.#read(fd)
      if (length <= 0) return
      left -= length
    }
  }
}
