import { statSync } from 'node:fs'
import { BerthError } from '../../common/errors.ts'
import { limits, MiB, SECOND } from '../../common/limits.ts'
import { allProcesses, processStatus } from '../../linux/process-identity.ts'
import { SIGKILL, signal } from '../../linux/spawn.ts'
import { release } from '../../wire/buffers.ts'
import { DEFAULT_PATH } from '../../wire/guest-layout.ts'
import type { ProcessInfo } from '../../wire/guest-messages.ts'
import type { Arguments, Environment, ProcessSelector } from '../../wire/operations.ts'
import { readToEnd, type Stream } from '../../wire/stream.ts'
import { unlessGone } from '../files/entries.ts'
import { runningTime } from '../loop.ts'
import { templateDefaults } from '../template-defaults.ts'
import { findUser, resolvePath } from '../users.ts'
import { findExecutable, signalTree } from './children.ts'
import { RunningProcess } from './running-process.ts'

const PAGE_BYTES = 4096
const RELEASE_TIME = 10 * SECOND

const matches = (selector: ProcessSelector) => (process: RunningProcess) =>
  'pid' in selector ? process.pid === selector.pid : process.request.tag === selector.tag

function missing(selector: ProcessSelector): never {
  const name = 'pid' in selector ? `PID ${selector.pid}` : `tag ${JSON.stringify(selector.tag)}`
  throw new BerthError('not_found', `no running process has ${name}`)
}

/** The processes that callers started. */
export class ProcessTable {
  /** What every process starts with, under its own variables. */
  environment: Environment = {}
  #lastKill = -Infinity
  readonly #running = new Map<number, RunningProcess>()
  /** Those that ended with nobody attached, kept so that their callers can still learn how. */
  readonly #unobserved: RunningProcess[] = []

  start(request: Arguments['startProcess'], stream: Stream) {
    const { cmd, args, envs } = request.command
    const user = findUser(request.user)
    const cwd = resolvePath(request.command.cwd || templateDefaults.workdir, user)
    if (!unlessGone(() => statSync(cwd))?.isDirectory()) {
      throw new BerthError('invalid_argument', `the working directory ${cwd} does not exist`)
    }
    const env = {
      PATH: DEFAULT_PATH,
      HOME: user.home,
      USER: user.name,
      LOGNAME: user.name,
      ...this.environment,
      ...envs,
    }
    const program = {
      path: findExecutable(cmd, env.PATH),
      argv: [cmd, ...args],
      env: Object.entries(env).map(([name, value]) => `${name}=${value}`),
      cwd,
    }
    const process: RunningProcess = new RunningProcess(request, program, user, (observed) => {
      if (this.#running.get(process.pid) === process) this.#running.delete(process.pid)
      if (!observed && this.#unobserved.push(process) > limits.retainedExits) this.#unobserved.shift()
    })
    this.#running.set(process.pid, process)
    return follow(process, stream)
  }

  attach(selector: ProcessSelector, stream: Stream) {
    const process = this.#running.values().find(matches(selector)) ?? this.#unobserved.findLast(matches(selector))
    return follow(process ?? missing(selector), stream)
  }

  list(stream: Stream): void {
    for (const { pid, request, isAlive } of this.#running.values()) {
      if (isAlive) stream.send({ pid, tag: request.tag, command: request.command } satisfies ProcessInfo)
    }
  }

  alive(selector: ProcessSelector): RunningProcess {
    const process = 'pid' in selector ? this.#running.get(selector.pid) : this.#running.values().find(matches(selector))
    return process?.isAlive ? process : missing(selector)
  }

  sendInput(selector: ProcessSelector, stream: Stream) {
    const process = this.alive(selector)
    return readToEnd(stream, ({ kind, payload }) => process.write(kind, payload).then(() => release(payload)))
  }

  signal(selector: ProcessSelector, number: number): void {
    signalTree(this.alive(selector).pid, number)
  }

  /** gVisor has no OOM killer. This kills a whole process group, as a pool would replace a single worker. */
  killLargest(limitMiB: number): void {
    const others = allProcesses().filter(({ group, state }) => group > 1 && state !== 'Z')
    const groups = [...Map.groupBy(others, ({ group }) => group)].map(([group, members]) => ({
      group,
      pages: members.reduce((sum, { pages }) => sum + pages, 0),
    }))
    const [victim] = groups.sort((a, b) => b.pages - a.pages)
    // The last victim's memory may not be back yet, and a small bystander must not pay for that.
    const isTooSoon = runningTime() - this.#lastKill < RELEASE_TIME
    if (!victim || (isTooSoon && victim.pages * PAGE_BYTES < (limitMiB * MiB) / 8)) return
    this.#killGroup(victim.group, limitMiB)
  }

  /** Linux has killed one process, and its group goes with it, unless its parent has already dealt with that. */
  killedByKernel(pid: number, limitMiB: number): void {
    const group = processStatus(pid)?.group
    if (group && group > 1) this.#killGroup(group, limitMiB)
  }

  #killGroup(group: number, limitMiB: number): void {
    this.#lastKill = runningTime()
    const process = this.#running.get(group)
    if (process) process.cause = `out of memory: the sandbox reached its limit of ${limitMiB} MiB`
    signal(-group, SIGKILL)
  }
}

function follow(process: RunningProcess, stream: Stream) {
  stream.send({ pid: process.pid })
  return process.output.follow(stream)
}
