import { once } from 'node:events'
import { constants as files, openSync, readFileSync } from 'node:fs'
import { Socket } from 'node:net'
import { constants } from 'node:os'
import { setTimeout as sleep } from 'node:timers/promises'
import { hasCode } from '../../common/errors.ts'
import { MiB } from '../../common/limits.ts'
import { connectTo, sendDescriptors } from '../../linux/descriptor-passing.ts'
import { bytesWaiting, WOULD_BLOCK, writeSome } from '../../linux/descriptors.ts'
import { processStatus } from '../../linux/process-identity.ts'
import { foregroundGroup, makeRaw, openTerminal, setTerminalSize, terminalSize } from '../../linux/terminal.ts'
import { jsonOf } from '../../wire/frame.ts'
import { guestCommand } from '../../wire/guest-layout.ts'
import { findUser } from '../users.ts'
import { parseSudo } from './arguments.ts'
import { SUDO_SOCKET, type SudoAnswer, sudoFrame } from './protocol.ts'

const FORWARDED = ['SIGHUP', 'SIGINT', 'SIGQUIT', 'SIGTERM', 'SIGUSR1', 'SIGUSR2', 'SIGALRM', 'SIGWINCH'] as const

/** From /proc, since Bun would decode them as UTF-8 and drop a `--`. */
const ownStrings = (file: string) => readFileSync(`/proc/self/${file}`, 'latin1').split('\0').slice(0, -1)

/** Runs the command, and returns the exit code that a shell would report for it. */
export async function sudo(): Promise<number> {
  const environment = Object.fromEntries(ownStrings('environ').map((entry) => entry.split(/=(.*)/s, 2)))
  const parsed = parseSudo(ownStrings('cmdline').slice(guestCommand('sudo').length), environment)
  const caller = findUser(`#${process.getuid?.()}`)
  const fd = connect(caller.name)
  if (!parsed) return 0

  const inForeground = (fd: number) => foregroundGroup(fd) === processStatus(process.pid)?.group
  const relay = inForeground(0) && inForeground(1) ? relayTerminal() : undefined
  sendDescriptors(fd, relay ? [relay.slave, relay.slave, inForeground(2) ? relay.slave : 2] : [0, 1, 2])
  const socket = new Socket({ fd, readable: true, writable: true })
  for (const name of FORWARDED) process.on(name, () => socket.write(sudoFrame({ signal: constants.signals[name] })))
  const origin = { SUDO_USER: caller.name, SUDO_UID: `${caller.uid}`, SUDO_GID: `${caller.gid}` }
  const env = { ...parsed.env, ...origin, SUDO_COMMAND: parsed.argv.join(' ').slice(0, 4096) }
  const cwd = `/proc/${process.pid}/cwd`
  socket.write(sudoFrame({ request: { ...parsed, env, cwd, terminal: relay?.path } }))

  const [frame] = await once(socket, 'data').finally(relay?.finish)
  const answer = jsonOf(frame) as SudoAnswer
  if ('error' in answer) throw new Error(answer.error)
  return 'code' in answer ? answer.code : 128 + answer.signal
}

function connect(caller: string): number {
  try {
    return connectTo(SUDO_SOCKET)
  } catch (error) {
    throw hasCode(error, 'EACCES') ? new Error(`${caller} is not in the sudo group`) : error
  }
}

/** A process in another session cannot use this terminal for job control, so it gets one of its own. */
function relayTerminal() {
  const { master, path } = openTerminal()
  const slave = openSync(path, files.O_RDWR | files.O_NOCTTY)
  const resize = () => setTerminalSize(master, terminalSize(0))
  resize()
  process.on('SIGWINCH', resize)
  const restore = makeRaw(0)
  const copy = async (from: number, write: (bytes: Buffer) => unknown) => {
    for await (const bytes of Bun.file(from).stream()) await write(Buffer.from(bytes))
  }
  const ended = () => {}
  let [shown, isShowing] = [0, false]
  const show = async (bytes: Buffer) => {
    isShowing = true
    await writeFully(1, bytes)
    ;[shown, isShowing] = [shown + bytes.length, false]
  }
  copy(master, show).catch(ended)
  copy(0, (bytes) => writeFully(master, bytes)).catch(ended)
  /** Shows what the command wrote, without chasing a child of it that keeps writing. */
  const finish = async () => {
    const enough = shown + MiB
    do await sleep(5)
    while ((isShowing || bytesWaiting(master) > 0) && shown < enough)
    restore()
  }
  return { slave, path, finish }
}

async function writeFully(fd: number, bytes: Buffer): Promise<void> {
  for (let rest = bytes; rest.length > 0; ) {
    const written = writeSome(fd, rest)
    if (written === 0) return
    if (written === WOULD_BLOCK) await sleep(1)
    else rest = rest.subarray(written)
  }
}
