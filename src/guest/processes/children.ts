import { accessSync, constants as files, statSync } from 'node:fs'
import { join } from 'node:path'
import { BerthError, hasCode } from '../../common/errors.ts'
import { limits } from '../../common/limits.ts'
import { readSome } from '../../linux/descriptors.ts'
import { allProcesses } from '../../linux/process-identity.ts'
import {
  childExitDescriptor,
  type ExitStatus,
  type Program,
  reapChildren,
  SIGKILL,
  SIGSTOP,
  signal,
  spawnSession,
} from '../../linux/spawn.ts'
import { whileReadable } from '../loop.ts'
import { scratch } from '../scratch.ts'

const waiting = new Map<number, (status: ExitStatus) => void>()

let admit = (spawn: () => number) => spawn()
let prepareToReap = () => {}

export function aroundSpawns(hook: typeof admit): void {
  admit = hook
}

export function beforeReaping(hook: typeof prepareToReap): void {
  prepareToReap = hook
}

/** The agent is the guest's init, so this reaps orphans too. */
export function startReaping(): void {
  const fd = childExitDescriptor()
  whileReadable(fd, () => {
    readSome(fd, scratch)
    prepareToReap()
    for (const [pid, status] of reapChildren()) {
      waiting.get(pid)?.(status)
      waiting.delete(pid)
    }
  })
}

/** Call it inside `asUser`. */
export function startChild(program: Program, onExit: (status: ExitStatus) => void): number {
  try {
    const pid = admit(() => spawnSession(program))
    waiting.set(pid, onExit)
    return pid
  } catch (error) {
    // A spawn does not say which of its steps was refused.
    if (hasCode(error, 'EACCES') && program.cwd && !mayExecute(program.cwd))
      throw new BerthError('permission_denied', `this user may not enter the working directory ${program.cwd}`)
    if (!hasCode(error, 'EAGAIN')) throw error
    throw new BerthError(
      'limit_reached',
      `this user has reached the limit of ${limits.processesPerUser} processes and threads; kill some first`,
    )
  }
}

export function findExecutable(name: string, searchPath: string): string {
  const found = name.includes('/')
    ? name
    : searchPath
        .split(':')
        .map((directory) => join(directory, name))
        .find((path) => mayExecute(path) && statSync(path).isFile())
  if (!found) throw new BerthError('not_found', `${name}: command not found`)
  return found
}

function mayExecute(path: string): boolean {
  try {
    accessSync(path, files.X_OK)
    return true
  } catch {
    return false
  }
}

/** Signals a session's leader with all that it started: its group, its terminal's jobs, and their descendants. */
export function signalTree(leader: number, number: number): void {
  // Held still, so that none forks or is orphaned between the look and the kill.
  if (number === SIGKILL) signal(-leader, SIGSTOP)
  const all = allProcesses()
  const children = Map.groupBy(all, ({ parent }) => parent)
  const tree = new Set(all.filter(({ session }) => session === leader))
  for (const { pid } of tree) for (const child of children.get(pid) ?? []) tree.add(child)
  for (const group of new Set([leader, ...[...tree].map(({ group }) => group)])) if (group > 1) signal(-group, number)
}
