import { constants } from 'node:os'
import type { BerthClient } from '../client/client.ts'
import { RemoteProcess } from '../client/process.ts'
import { SECOND } from '../common/limits.ts'
import { Exit } from './failure.ts'
import { LocalTerminal, terminalSize } from './local-terminal.ts'
import { signalCode, warn, write } from './output.ts'
import { STOP_SIGNALS } from './signals.ts'

/** How long a command has to end after SIGTERM or SIGHUP. */
const GRACE = 10 * SECOND
/** How long the server has to confirm a kill. */
const KILL_WAIT = 2 * SECOND
/** npm forwards the Ctrl-C that the terminal has already sent. */
export const SAME_KEYPRESS_MS = 200
const CTRL_D = Uint8Array.of(4)
const TERMINAL_VARIABLES = { TERM: 'xterm-256color', LANG: 'C.UTF-8' }

interface Attachment {
  command: [string, ...string[]]
  env?: Record<string, string>
  cwd?: string
  user?: string
  hasTerminal: boolean
  hasStdin: boolean
}

type Leave = (exit: Exit) => void

/** The first signal is the command's to handle. It is killed at a second, or if it outlasts one that must end it. */
function signalForwarder(remote: RemoteProcess, leave: Leave) {
  let first: number | undefined
  return (name: NodeJS.Signals) => {
    const kill = () => {
      remote.signal(constants.signals.SIGKILL)
      setTimeout(leave, KILL_WAIT, new Exit(signalCode('SIGKILL')))
    }
    if (first !== undefined) return Date.now() - first > SAME_KEYPRESS_MS && kill()
    first = Date.now()
    remote.signal(constants.signals[name])
    return (name === 'SIGTERM' || name === 'SIGHUP') && setTimeout(kill, GRACE)
  }
}

async function sendInput(remote: RemoteProcess, hasStdin: boolean, terminal: LocalTerminal | undefined, leave: Leave) {
  for await (const bytes of hasStdin ? process.stdin : []) {
    if (terminal?.isEscape(bytes)) return leave(new Exit(signalCode('SIGHUP')))
    await remote.write(bytes)
  }
  if (terminal) await remote.write(CTRL_D)
  else remote.end()
}

/** Runs a command in a sandbox on this process's own streams and signals. Returns its exit code. */
export async function attach(client: BerthClient, id: string, attachment: Attachment): Promise<number> {
  const { hasTerminal, hasStdin, ...start } = attachment
  const screen = hasTerminal && { terminal: terminalSize(), env: { ...TERMINAL_VARIABLES, ...start.env } }
  const remote = new RemoteProcess(client, id, { type: 'start', ...start, ...screen }, (bytes, stream) =>
    write(process[stream], bytes),
  )
  const { promise: left, reject: leave } = Promise.withResolvers<never>()
  // With a terminal the keys send their own signals, so one that comes here is meant for this process.
  const onSignal = hasTerminal
    ? (name: NodeJS.Signals) => leave(new Exit(signalCode(name)))
    : signalForwarder(remote, leave)
  for (const name of [...STOP_SIGNALS, 'SIGQUIT'] as const) process.on(name, () => onSignal(name))

  const relay = async () => {
    await Promise.race([remote.started, left])
    const resize = () => remote.resize(terminalSize().cols, terminalSize().rows)
    using terminal = hasTerminal ? new LocalTerminal(resize) : undefined
    sendInput(remote, hasStdin, terminal, leave).catch(leave)
    const exit = await Promise.race([remote.exited, left])
    if (terminal) terminal.isCutOff = 'signal' in exit
    return exit
  }
  const exit = await relay().finally(() => remote.close())
  if ('code' in exit) return exit.code
  if (exit.cause) warn(exit.cause)
  return signalCode(exit.signal)
}
