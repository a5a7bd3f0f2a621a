import { BerthError, messageOf } from '../../common/errors.ts'
import { limits, SECOND } from '../../common/limits.ts'
import type { Environment } from '../../wire/operations.ts'
import { readSelf, type Self } from '../self.ts'
import { bashKernel } from './bash-kernel.ts'
import { javaScriptKernel } from './javascript-kernel.ts'
import { type Emit, failure, type Kernel, printed } from './kernel.ts'
import { pythonKernel } from './python-kernel.ts'

const KERNELS = {
  python: pythonKernel,
  javascript: javaScriptKernel('js'),
  typescript: javaScriptKernel('ts'),
  bash: bashKernel,
}
export type Language = keyof typeof KERNELS
export const LANGUAGES = Object.keys(KERNELS) as Language[]

const INTERRUPT_EVERY = 2 * SECOND
const INTERRUPTS = 5

export interface Call {
  code: string
  env: Environment
  emit: Emit
  /** Nobody wants its output any more. */
  abandoned: AbortSignal
}

interface Running extends Kernel {
  /** As this kernel last heard of it. */
  self: Self
  cells: number
  /** Why it was ended on purpose. */
  dismissal?: string
}

/** Counts attempts, not time, so that a pause of the sandbox is not held against the code. Gives the way to stop. */
function interrupt({ process }: Kernel): () => void {
  let attempts = 0
  const attempt = () => process.signal(attempts++ < INTERRUPTS ? 'SIGINT' : 'SIGKILL')
  const timer = setInterval(attempt, INTERRUPT_EVERY)
  attempt()
  return () => clearInterval(timer)
}

/** State that lasts between calls, held by one kernel after another. Its calls take turns. */
export class Context {
  #kernel: Running | undefined
  #tail: Promise<unknown> = Promise.resolve()
  #calls = 0
  #isClosed = false

  constructor(
    readonly id: string,
    readonly language: Language,
    readonly cwd: string,
  ) {}

  toJSON() {
    return { id: this.id, language: this.language, cwd: this.cwd }
  }

  /** Settles once a new kernel is ready. */
  async restart(): Promise<void> {
    this.#dismiss('the context was restarted')
    const { process, ready } = this.#launch()
    await process.unlessEnded(ready)
  }

  close(): void {
    this.#isClosed = true
    this.#dismiss('the context was removed')
  }

  /** Throws at once if it has no room. After that, every failure is one of the call's outputs. */
  execute(call: Call): Promise<void> {
    if (this.#calls >= limits.codeCallsPerContext)
      throw new BerthError('limit_reached', `${limits.codeCallsPerContext} calls are already waiting for this context`)
    this.#calls++
    const done = this.#tail
      .then(() => this.#run(call))
      .catch((error) => call.emit(failure('KernelError', messageOf(error))))
      .finally(() => this.#calls--)
    this.#tail = done
    return done
  }

  async #run({ code, env, emit, abandoned }: Call): Promise<void> {
    if (abandoned.aborted) return
    if (this.#isClosed) throw new Error('the context was removed')
    if (this.#kernel?.process.hasEnded) {
      const how = await this.#kernel.process.ended
      emit(printed('stderr', `The kernel ${how}. This call runs in a new one, without the earlier variables.\n`))
    }
    const kernel = this.#kernel && !this.#kernel.process.hasEnded ? this.#kernel : this.#launch()
    let stopInterrupting = () => {}
    const onAbandoned = () => (stopInterrupting = interrupt(kernel))
    try {
      const run = await kernel.process.unlessEnded(kernel.ready)
      if (abandoned.aborted) return
      abandoned.addEventListener('abort', onAbandoned)
      await kernel.process.unlessEnded(run({ code, env, adopt: newsFor(kernel) }, emit))
      emit({ type: 'number_of_executions', execution_count: ++kernel.cells })
    } catch (error) {
      if (!kernel.process.hasEnded) throw error
      emit(failure('KernelDied', `${kernel.dismissal ?? messageOf(error)}; its variables are lost`))
      // If nobody heard that, the next call is told.
      if (!abandoned.aborted && this.#kernel === kernel) this.#kernel = undefined
    } finally {
      abandoned.removeEventListener('abort', onAbandoned)
      stopInterrupting()
    }
  }

  #launch(): Running {
    const self = readSelf()
    this.#kernel = { ...KERNELS[this.language]({ cwd: this.cwd, env: self.env }), self, cells: 0 }
    return this.#kernel
  }

  #dismiss(why: string): void {
    if (this.#kernel) this.#kernel.dismissal = why
    this.#kernel?.process.signal('SIGKILL')
    this.#kernel = undefined
  }
}

/** In a new history, the variables that are new too: those that code has changed since are left alone. */
function newsFor(kernel: Running): Environment | undefined {
  const [before, now] = [kernel.self, readSelf()]
  if (now.history === before.history) return undefined
  kernel.self = now
  return Object.fromEntries(Object.entries(now.env).filter(([name, value]) => before.env[name] !== value))
}
