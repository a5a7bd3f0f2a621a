import { type Clock, sleep } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { KiB, limits, SECOND } from '../common/limits.ts'
import { parse } from '../common/parse.ts'
import type { Caller } from '../control/authority.ts'
import type { Start } from '../control/store/sandboxes.ts'
import type { Operation } from '../routing/operation.ts'
import type { Router } from '../routing/router.ts'
import { buildPaths } from '../wire/guest-layout.ts'
import { ProcessExit } from '../wire/guest-messages.ts'
import type { Command } from '../wire/operations.ts'
import { Kind, readToEnd } from '../wire/stream.ts'
import type { Context } from './recipe.ts'
import { scriptCommand, type scripts } from './scripts.ts'

const QUOTED_OUTPUT = 2 * KiB
const LONGEST_LINE = 8 * KiB
const LONGEST_ANSWER = limits.restBody

class CommandFailed extends BerthError {
  constructor(what: string, exit: ProcessExit, output: string) {
    const how =
      'code' in exit ? `exit code ${exit.code}` : `signal ${exit.signal}${exit.cause ? ` (${exit.cause})` : ''}`
    super('wrong_state', `${what} failed with ${how}${output ? `:\n${output}` : ''}`)
  }
}

/** Cuts one stream of output into lines. A progress bar's carriage returns end lines too. */
function lineReader(onLine: (line: string) => void) {
  const decoder = new TextDecoder()
  let rest = ''
  return (bytes?: Buffer) => {
    const lines = (rest + decoder.decode(bytes, { stream: Boolean(bytes) })).split(/[\r\n]/)
    rest = bytes && (lines.at(-1) ?? '').length < LONGEST_LINE ? (lines.pop() ?? '') : ''
    for (const line of lines) if (line) onLine(line)
  }
}

/** Runs a template's commands in one sandbox, by the same signed path as any caller's. */
export class Shell {
  constructor(
    private readonly around: { router: Router; clock: Clock },
    private readonly caller: Caller,
    private readonly say: (line: string) => void,
  ) {}

  async run(command: string, context: Context): Promise<void> {
    await this.#finish('the command', this.#login(command, context), this.say)
  }

  /** Returns what it printed on standard output. */
  async script(name: keyof typeof scripts, ...args: string[]): Promise<string> {
    let answer = ''
    const operation = this.#open(scriptCommand(name, args), 'root')
    await this.#finish(name, operation, this.say, (bytes) => {
      answer += bytes.toString('latin1')
      if (answer.length > LONGEST_ANSWER) throw new BerthError('too_large', `${name} printed too much`)
    })
    return Buffer.from(answer, 'latin1').toString()
  }

  async receiveUpload(parts: AsyncIterable<Buffer>): Promise<void> {
    const operation = this.around.router.open(this.caller, 'writeFiles', { user: 'root', metadata: {} })
    const send = async () => {
      operation.send({ path: buildPaths.upload })
      for await (const part of parts) {
        await operation.writable()
        operation.write(Kind.bytes, part)
      }
      operation.end()
    }
    await Promise.all([readToEnd(operation, () => {}), send()]).finally(() => operation.close())
  }

  /** Returns once the ready command has succeeded. The start command runs on. */
  async start({ command, ready, ...place }: Start, env: Context['env'], patience = limits.readiness): Promise<void> {
    const started = command && this.#login(command, { ...place, env })
    const check = `PATH=$PATH:${buildPaths.tools}/bin\n${ready}`
    const deadline = this.around.clock.uptime() + patience
    let attempt: Operation | undefined
    let isOver = false
    const becomeReady = async () => {
      for (let wait = 50; !isOver; wait = Math.min(2 * wait, SECOND)) {
        attempt = this.#login(check, { ...place, env }, Math.max(1, Math.round(deadline - this.around.clock.uptime())))
        try {
          return await this.#finish(`after ${patience / SECOND} s, the ready command`, attempt, () => {})
        } catch (error) {
          if (!(error instanceof CommandFailed) || this.around.clock.uptime() > deadline) throw error
        }
        await sleep(this.around.clock, wait)
      }
    }
    const readiness = becomeReady()
    const running = started ? this.#finish('the start command', started, this.say) : Promise.resolve()
    await Promise.race([readiness, running.then(() => readiness)]).finally(() => {
      isOver = true
      for (const operation of [started, attempt]) if (operation) operation.close()
    })
  }

  #login(command: string, { env, user, workdir }: Context, timeoutMs?: number): Operation {
    return this.#open(
      { cmd: '/bin/bash', args: ['-l', '-c', command], envs: env, cwd: workdir || '~' },
      user,
      timeoutMs,
    )
  }

  #open(command: Command, user: string, timeoutMs?: number): Operation {
    return this.around.router.open(this.caller, 'startProcess', { command, user, stdin: false, timeoutMs })
  }

  async #finish(what: string, operation: Operation, say: (line: string) => void, onStdout?: (bytes: Buffer) => void) {
    let tail = ''
    const onLine = (line: string) => {
      tail = `${tail}\n${line}`.slice(-QUOTED_OUTPUT)
      say(line)
    }
    const [stdout, stderr] = [lineReader(onLine), lineReader(onLine)]
    const result = await readToEnd(operation, ({ kind, payload }) => {
      if (kind === Kind.bytes) (onStdout ?? stdout)(payload)
      if (kind === Kind.stderr) stderr(payload)
    }).finally(() => operation.close())
    for (const flush of [stdout, stderr]) flush()
    const exit = parse(ProcessExit, result, 'exit', 'protocol')
    if (!('code' in exit) || exit.code !== 0) throw new CommandFailed(what, exit, tail.trim())
  }
}
