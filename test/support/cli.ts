import { expect } from 'bun:test'
import { type SpawnOptions, spawn } from 'node:child_process'
import { once } from 'node:events'
import { BERTH } from './server.ts'
import { until } from './until.ts'

/** A command in a process group of its own, as a terminal would run it. */
export function launch([command = '', ...args]: string[], options: SpawnOptions = {}) {
  const child = spawn(command, args, { ...options, stdio: 'pipe', detached: true })
  const run = {
    pid: child.pid as number,
    output: '',
    exit: once(child, 'close').then(([code, signal]): number | string => code ?? signal),
    prints: (text: string) =>
      until(() => {
        if (run.output.includes(text)) return true
        if (child.exitCode !== null) throw new Error(`it ended without saying "${text}":\n${run.output}`)
      }),
    /** Should a test fail, what it started must still end. */
    async [Symbol.asyncDispose]() {
      if (child.exitCode === null && !child.signalCode) process.kill(-run.pid, 'SIGTERM')
      await run.exit
    },
  }
  for (const pipe of [child.stdout, child.stderr]) pipe.on('data', (bytes) => (run.output += bytes))
  return run
}

export const berth = (args: string[], options?: SpawnOptions) => launch([BERTH, ...args], options)

/** A mistake gets a failing exit code, and a line or two that says `what`, with no stack trace. */
export async function expectMistake(started: ReturnType<typeof launch>, what: string): Promise<void> {
  await using run = started
  await run.prints(what)
  expect(await run.exit).toBe(1)
  expect(run.output).not.toMatch(/^\s+at |\.ts:\d/m)
  expect(run.output.trim().split('\n').slice(2)).toEqual([])
}
