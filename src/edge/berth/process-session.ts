import type { z } from 'zod'
import { BerthError, hasCode } from '../../common/errors.ts'
import { limits } from '../../common/limits.ts'
import type { Caller } from '../../control/authority.ts'
import type { Operation } from '../../routing/operation.ts'
import type { Router } from '../../routing/router.ts'
import { countGarbage, release } from '../../wire/buffers.ts'
import { ProcessExit, ProcessStarted } from '../../wire/guest-messages.ts'
import type { Arguments, CallerOperation } from '../../wire/operations.ts'
import { Kind, readToEnd } from '../../wire/stream.ts'
import { checked, messageIn } from '../e2b/envd/exchange.ts'
import type { FromClient, FromServer, Opening } from './process-messages.ts'

const SIGHUP = 1
const [STDOUT, STDERR] = [Buffer.of(1), Buffer.of(2)]

/** A process that has ended, or closed its input, makes these harmless. */
const unlessTooLate = (error: unknown) => {
  if (!hasCode(error, 'not_found', 'wrong_state')) throw error
}

/** One process and its client. Each side may be a window ahead of the other's acknowledgements, so nothing waits behind data. */
export class ProcessSession {
  readonly #operations = new Set<Operation>()
  readonly #output: Operation
  readonly #process: Promise<{ pid: number }>
  readonly #inputKind: Kind
  readonly #failed = Promise.withResolvers<never>()
  #input: Promise<{ operation: Operation; taken: Promise<unknown> }> | undefined
  #hasInputEnded = false
  #controls: Promise<unknown> = Promise.resolve()
  #pendingControls = 0
  #pendingInputs = 0
  #inputAhead = 0
  #outputAhead = 0
  #onCredit = () => {}
  #isOver = false

  constructor(
    private readonly router: Router,
    private readonly caller: Caller,
    opening: z.output<typeof Opening>,
    private readonly send: (message: FromServer | Buffer) => void,
  ) {
    this.#inputKind = opening.terminal ? Kind.terminal : Kind.bytes
    if (opening.type === 'attach') this.#output = this.#open('attachProcess', { process: { pid: opening.pid } })
    else {
      const { command, env, cwd, user, terminal, timeoutMs } = opening
      const [cmd, ...args] = command
      const request = { command: { cmd, args, envs: env, cwd }, user, terminal, timeoutMs, stdin: true }
      this.#output = this.#open('startProcess', request)
    }
    this.#process = this.#output.next().then((record) => messageIn(ProcessStarted, record))
  }

  /** Relays output until the process ends. */
  async run(): Promise<void> {
    try {
      await Promise.race([this.#relay(), this.#failed.promise])
    } finally {
      this.#isOver = true
      for (const operation of this.#operations) operation.close()
    }
  }

  write(bytes: Buffer): void {
    if (this.#isOver) return
    if (this.#hasInputEnded) throw new BerthError('invalid_argument', 'input came after eof')
    if (this.#inputAhead >= limits.streamWindow || this.#pendingInputs >= limits.pendingMessages)
      throw new BerthError('invalid_argument', 'input came beyond its window')
    this.#pendingInputs++
    this.#inputAhead += bytes.length
    this.#input ??= this.#process.then((process) => {
      const operation = this.#open('sendInput', { process })
      const taken = readToEnd(operation).catch(unlessTooLate).catch(this.#failed.reject)
      return { operation, taken: taken.then(() => operation.close()) }
    })
    this.#input
      .then(async ({ operation }) => {
        operation.write(this.#inputKind, bytes)
        // Input that the process has refused is dropped, as a closed pipe's would be.
        await operation.writable().catch(() => {})
        this.#pendingInputs--
        this.#inputAhead -= bytes.length
        this.send({ type: 'ack', bytes: bytes.length })
      })
      .catch(this.#failed.reject)
  }

  take(message: FromClient): void {
    if (this.#isOver) return
    if (message.type === 'ack') {
      this.#outputAhead = Math.max(0, this.#outputAhead - message.bytes)
      this.#onCredit()
    } else if (message.type === 'eof') this.#endInput().catch(this.#failed.reject)
    else {
      if (++this.#pendingControls > limits.pendingMessages)
        throw new BerthError('limit_reached', 'too many messages at once')
      this.#controls = this.#controls
        .then(() => this.#control(message))
        .then(() => this.#pendingControls--, this.#failed.reject)
    }
  }

  /** The client has gone. As when an SSH connection drops, only a process that asked to outlives it. */
  async hangUp(): Promise<void> {
    if (!this.#isOver) await this.#control({ type: 'signal', signal: SIGHUP }).catch(() => {})
    this.#failed.reject(new BerthError('unavailable', 'the client has gone'))
  }

  async #relay(): Promise<void> {
    this.send({ type: 'started', ...(await this.#process) })
    const exit = await readToEnd(this.#output, async ({ kind, payload }) => {
      if (kind === Kind.message) throw new BerthError('protocol', "the sandbox's agent sent a message amid output")
      while (this.#outputAhead >= limits.streamWindow) await new Promise<void>((resolve) => (this.#onCredit = resolve))
      this.#outputAhead += payload.length
      this.send(Buffer.concat([kind === Kind.stderr ? STDERR : STDOUT, payload]))
      countGarbage(payload.length)
      release(payload)
    })
    this.send({ type: 'exit', ...checked(ProcessExit, exit) })
  }

  async #endInput(): Promise<void> {
    if (this.#hasInputEnded) return
    this.#hasInputEnded = true
    const input = await this.#input
    input?.operation.end()
    await input?.taken
    await this.#ask('closeInput', { process: await this.#process })
  }

  async #control(message: FromClient & { type: 'resize' | 'signal' }): Promise<void> {
    const process = await this.#process
    if (message.type === 'signal') await this.#ask('signalProcess', { process, signal: message.signal })
    else await this.#ask('resizeTerminal', { process, size: { cols: message.cols, rows: message.rows } })
  }

  async #ask<Name extends CallerOperation>(name: Name, args: Arguments[Name]): Promise<void> {
    const operation = this.#open(name, args)
    await readToEnd(operation).catch(unlessTooLate)
    operation.close()
    this.#operations.delete(operation)
  }

  #open<Name extends CallerOperation>(name: Name, args: Arguments[Name]): Operation {
    if (this.#isOver) throw new BerthError('wrong_state', 'the process has ended')
    const operation = this.router.open(this.caller, name, args)
    this.#operations.add(operation)
    return operation
  }
}
