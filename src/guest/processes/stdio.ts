import { closeSync, constants, openSync } from 'node:fs'
import { pipe, setNonBlocking } from '../../linux/descriptors.ts'
import { O_CLOEXEC } from '../../linux/libc.ts'
import { openTerminal, setTerminalSize } from '../../linux/terminal.ts'
import type { TerminalSize } from '../../wire/operations.ts'
import { Kind } from '../../wire/stream.ts'

/** A child's three streams, and the agent's ends of them. Made inside `asUser`, so that /dev/stdout opens. */
export interface Stdio {
  child: (number | string)[]
  /** Closed once the child has started. */
  childOnly: number[]
  outputs: Map<number, Kind>
  input?: number
}

/** Real pipes: programs open /dev/stdout, which a socket refuses. */
export function pipes(withStdin: boolean): Stdio {
  const [stdout, stderr] = [pipe(), pipe()]
  const stdin = withStdin ? pipe() : undefined
  for (const fd of [stdout.read, stderr.read, stdin?.write]) if (fd !== undefined) setNonBlocking(fd)
  return {
    child: [stdin?.read ?? '/dev/null', stdout.write, stderr.write],
    childOnly: [stdout.write, stderr.write, ...(stdin ? [stdin.read] : [])],
    outputs: new Map([
      [stdout.read, Kind.bytes],
      [stderr.read, Kind.stderr],
    ]),
    input: stdin?.write,
  }
}

export function terminal(size: TerminalSize): Stdio {
  const { master, path } = openTerminal()
  setTerminalSize(master, size)
  // Held open, so that the master does not hang up before the child has opened its own.
  const slave = openSync(path, constants.O_RDWR | constants.O_NOCTTY | O_CLOEXEC)
  return { child: [path, 0, 0], childOnly: [slave], outputs: new Map([[master, Kind.terminal]]), input: master }
}

export function closeAgentEnds({ outputs, input }: Stdio): void {
  for (const fd of new Set([...outputs.keys(), input])) if (fd !== undefined) closeSync(fd)
}
