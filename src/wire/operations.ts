import type { EdgeIdentity } from '../identity/execution.ts'
import type { Protocol, Scope } from '../identity/scope.ts'

/** Rises when a change would confuse an agent that an older snapshot holds. */
export const AGENT_PROTOCOL = 1

/**
 * What the edge may do once an open may have reached a guest, and its path has failed:
 * - `resume`: attach again at the stream's offsets, in the same history. Otherwise the outcome is unknown.
 * - `restart`: the same; and as it changes nothing, it may start over in another history if no answer has come.
 */
type Replay = 'resume' | 'restart'

export type Operation =
  | { code: number; scope: Scope; replay: Replay }
  /** The sandbox manager's own. No capability grants these. */
  | { code: number; scope: 'manager' }

const files = (access: Scope['access']): Scope => ({ purpose: 'files', access })
const processes = (access: Scope['access']): Scope => ({ purpose: 'processes', access })

/** Snapshots hold agents that know these codes: never change or reuse one. */
export const operations = {
  boot: { code: 1, scope: 'manager' },
  assume: { code: 2, scope: 'manager' },
  exportDisk: { code: 3, scope: 'manager' },
  relieveMemory: { code: 4, scope: 'manager' },
  hold: { code: 5, scope: 'manager' },
  awaitMemoryKill: { code: 6, scope: 'manager' },
  exportImage: { code: 7, scope: 'manager' },
  rehearse: { code: 8, scope: 'manager' },

  ping: { code: 16, scope: processes('read'), replay: 'restart' },
  listProcesses: { code: 17, scope: processes('read'), replay: 'restart' },
  attachProcess: { code: 18, scope: processes('read'), replay: 'resume' },
  startProcess: { code: 19, scope: processes('write'), replay: 'resume' },
  sendInput: { code: 20, scope: processes('write'), replay: 'resume' },
  closeInput: { code: 21, scope: processes('write'), replay: 'resume' },
  signalProcess: { code: 22, scope: processes('write'), replay: 'resume' },
  resizeTerminal: { code: 23, scope: processes('write'), replay: 'resume' },

  readFile: { code: 32, scope: files('read'), replay: 'restart' },
  stat: { code: 33, scope: files('read'), replay: 'restart' },
  listDirectory: { code: 34, scope: files('read'), replay: 'restart' },
  watch: { code: 35, scope: files('read'), replay: 'resume' },
  createWatcher: { code: 36, scope: files('read'), replay: 'resume' },
  drainWatcher: { code: 37, scope: files('read'), replay: 'resume' },
  removeWatcher: { code: 38, scope: files('read'), replay: 'resume' },
  writeFiles: { code: 39, scope: files('write'), replay: 'resume' },
  makeDirectory: { code: 40, scope: files('write'), replay: 'resume' },
  move: { code: 41, scope: files('write'), replay: 'resume' },
  remove: { code: 42, scope: files('write'), replay: 'resume' },

  joinPort: { code: 48, scope: { purpose: 'port', access: 'write' }, replay: 'resume' },
} as const satisfies Record<keyof Arguments, Operation>

export type OperationName = keyof typeof operations
export type ManagerOperation = {
  [Name in OperationName]: (typeof operations)[Name]['scope'] extends 'manager' ? Name : never
}[OperationName]
export type CallerOperation = Exclude<OperationName, ManagerOperation>

export const operationByCode: ReadonlyMap<number, Operation & { name: OperationName }> = new Map(
  Object.entries(operations).map(([name, operation]) => [
    operation.code,
    { ...operation, name: name as OperationName },
  ]),
)

export type Environment = Record<string, string>
export type ProcessSelector = { pid: number } | { tag: string }
export type TerminalSize = { cols: number; rows: number }
export type Command = { cmd: string; args: string[]; envs: Environment; cwd?: string }
export type AtPath = { user?: string; path: string }
export type WatchTarget = AtPath & { recursive: boolean; includeEntry: boolean }
type None = Record<string, never>

export interface Arguments {
  /** Takes an exported disk as records, if there is one, and then mounts the root. */
  boot: None
  /** A guest with a kernel of its own takes the time and the seed, in hex, before its processes run again. */
  assume: { history: string; env: Environment; keepStreams: boolean; caCertificate: string; now: number; seed: string }
  /** Stops every process, for one instant's disk. With `hold` they stay stopped until the next `assume`. */
  exportDisk: { hold: boolean }
  /** Answers as `readFile` does, with the image that a build has packed. */
  exportImage: None
  /** For a guest in the pool: does ahead of time what makes a first activation and a first command slow. */
  rehearse: { caCertificate: string }
  relieveMemory: { limitMiB: number }
  /** In a virtual machine: freezes every process until the next `assume`. */
  hold: None
  /** In a virtual machine: ends once its kernel has had to kill for lack of memory. */
  awaitMemoryKill: None

  ping: None
  listProcesses: None
  attachProcess: { process: ProcessSelector }
  startProcess: {
    user?: string
    command: Command
    tag?: string
    stdin: boolean
    terminal?: TerminalSize
    timeoutMs?: number
  }
  /** Takes `bytes` records for stdin, or `terminal` records. */
  sendInput: { process: ProcessSelector }
  closeInput: { process: ProcessSelector }
  signalProcess: { process: ProcessSelector; signal: number }
  resizeTerminal: { process: ProcessSelector; size: TerminalSize }

  /** A negative `start` counts from the end; `end` is exclusive. */
  readFile: AtPath & { range?: { start: number; end?: number } }
  stat: AtPath
  listDirectory: AtPath & { depth: number }
  watch: WatchTarget
  createWatcher: WatchTarget
  drainWatcher: { id: string }
  removeWatcher: { id: string }
  /** Takes, for each file, a `{path}` message and its bytes. The next message, or the end, commits the file. */
  writeFiles: { user?: string; metadata: Record<string, string> }
  makeDirectory: AtPath
  move: AtPath & { to: string }
  remove: AtPath

  /** Sends a message once it is connected and another when the server has no more to say; ends when both sides have. */
  joinPort: { port: number; protocol: Protocol }
}

/** The scope that one use of an operation needs. */
export function scopeOf<Name extends CallerOperation>(name: Name, args?: Arguments[Name]): Scope {
  const { scope } = operations[name]
  if (name !== 'joinPort') return scope
  const { port = 0, protocol = 'tcp' } = Object(args) as Partial<Arguments['joinPort']>
  return { ...scope, port, protocol }
}

/** Names a caller's stream for good, whichever path it arrives on. */
export interface StreamName {
  edge: EdgeIdentity
  /** Rises with each operation of that edge. */
  number: number
  /** Rises with each path, so that a late open cannot take the stream back. */
  attempt: number
  /** The edge will never ask to *start* a stream numbered below this. */
  floor: number
  history: string
}

/** An `open` frame's payload. The manager's streams are not resumable, and have no name. */
export interface Opening {
  name?: StreamName
  args: unknown
}
