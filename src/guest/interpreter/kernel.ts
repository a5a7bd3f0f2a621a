import { type ChildProcessWithoutNullStreams, spawn } from 'node:child_process'
import { constants } from 'node:os'
import { limits, MiB } from '../../common/limits.ts'
import { signal } from '../../linux/spawn.ts'
import { DEFAULT_PATH } from '../../wire/guest-layout.ts'
import type { Environment } from '../../wire/operations.ts'
import { findUser } from '../users.ts'

export interface Failure {
  type: 'error'
  name: string
  value: string
  traceback: string
}

/** A line of the answer to `/execute`. */
export type Output =
  | { type: 'stdout' | 'stderr'; text: string; timestamp: number }
  | { type: 'result'; is_main_result: boolean; [format: string]: unknown }
  | { type: 'number_of_executions'; execution_count: number }
  | Failure

export type Emit = (output: Output) => void

export const printed = (type: 'stdout' | 'stderr', text: string): Output => ({
  type,
  text,
  timestamp: Date.now() * 1e6,
})

export const failure = (name: string, value: string): Failure => ({ type: 'error', name, value, traceback: '' })

export const OUTPUT_TOO_LARGE = failure(
  'OutputTooLarge',
  `an output of over ${limits.codeOutput / MiB} MiB was left out; write it to a file instead`,
)

export const VARIABLE_NAME = /^[A-Za-z_]\w*$/

export interface Cell {
  code: string
  /** For this cell alone. */
  env: Environment
  /** The kernel has been restored into another history: it takes these variables for good, and new random state. */
  adopt?: Environment
}

/** Runs one cell at a time, and does not settle if the process ends first. */
export type RunCell = (cell: Cell, emit: Emit) => Promise<void>

export interface Kernel {
  process: KernelProcess
  /** Does not settle if the process ends first. */
  ready: Promise<RunCell>
}

export interface Surroundings {
  cwd: string
  env: Environment
}

/** Runs as the default user, in a session of its own: running out of memory then costs only this kernel. */
export class KernelProcess {
  readonly child: ChildProcessWithoutNullStreams
  /** Says how. */
  readonly ended: Promise<string>
  hasEnded = false
  /** What may explain a failure to start. */
  lastWords = ''

  constructor(command: string[], { cwd, env }: Surroundings) {
    const { uid, gid, name, home } = findUser()
    // Bun's own change of user would drop the groups, and with them sudo.
    const asUser = [`--reuid=${uid}`, `--regid=${gid}`, '--init-groups', '--pdeathsig=KILL', '--']
    this.child = spawn('/usr/bin/setpriv', [...asUser, ...command], {
      cwd,
      env: { PATH: DEFAULT_PATH, HOME: home, USER: name, LOGNAME: name, LANG: 'C.UTF-8', ...env },
      detached: true,
    })
    this.child.stdin.on('error', () => {})
    this.ended = new Promise<string>((resolve) => {
      this.child.on('error', (error) => resolve(`could not be started (${error.message})`))
      this.child.on('exit', (code, signal) => {
        const hint = signal === 'SIGKILL' ? ', as happens when the sandbox runs out of memory' : ''
        resolve(signal ? `was ended by ${signal}${hint}` : `exited with code ${code}`)
      })
    }).finally(() => {
      this.signal('SIGKILL')
      this.hasEnded = true
    })
  }

  /** Reaches the programs that its code has started too. */
  signal(name: 'SIGINT' | 'SIGKILL'): void {
    if (this.child.pid && !this.hasEnded) signal(-this.child.pid, constants.signals[name])
  }

  /** Unlike a race with `ended`, this leaves nothing behind for each call. */
  unlessEnded<T>(work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const fail = () => void this.ended.then((how) => reject(new Error(`the kernel ${how}\n${this.lastWords}`.trim())))
      if (this.hasEnded) return fail()
      this.child.on('exit', fail).on('error', fail)
      work.then(resolve, reject).finally(() => this.child.off('exit', fail).off('error', fail))
    })
  }
}
