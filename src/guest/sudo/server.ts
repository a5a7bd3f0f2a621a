import { chmodSync, chownSync, closeSync, existsSync } from 'node:fs'
import { basename } from 'node:path'
import { BerthError, hasCode } from '../../common/errors.ts'
import { acceptFrom, listenAt, receiveDescriptors } from '../../linux/descriptor-passing.ts'
import { readSome, WOULD_BLOCK, writeSome } from '../../linux/descriptors.ts'
import { asUser, inDirectory, type Program, SIGKILL, signal } from '../../linux/spawn.ts'
import { FrameParser, jsonOf } from '../../wire/frame.ts'
import { DEFAULT_PATH } from '../../wire/guest-layout.ts'
import { toGuestError } from '../errors.ts'
import { whileReadable } from '../loop.ts'
import { findExecutable, signalTree, startChild } from '../processes/children.ts'
import { scratch } from '../scratch.ts'
import { findGroup, findUser } from '../users.ts'
import { SUDO_SOCKET, type SudoAnswer, type SudoMessage, type SudoRequest, sudoFrame } from './protocol.ts'

export function serveSudo(): void {
  const listener = listenAt(SUDO_SOCKET)
  chownSync(SUDO_SOCKET, 0, findGroup('sudo') ?? 0)
  chmodSync(SUDO_SOCKET, 0o660)
  whileReadable(listener, () => {
    const socket = acceptFrom(listener)
    if (socket !== undefined) whileReadable(socket, () => serveClient(socket, receiveDescriptors(socket)))
  })
}

function serveClient(socket: number, stdio: number[]): void {
  let pid: number | undefined
  let open = true
  const closeStdio = () => {
    for (const fd of stdio.splice(0)) closeSync(fd)
  }
  const finish = (answer: SudoAnswer) => {
    if (!open) return
    open = false
    closeStdio()
    writeSome(socket, sudoFrame(answer))
    whileReadable(socket, undefined)
    closeSync(socket)
  }
  const parser = new FrameParser((frame) => {
    const message = jsonOf(frame) as SudoMessage
    if ('request' in message) pid ??= run(message.request, stdio, finish)
    else if (pid) signal(-pid, message.signal)
    closeStdio()
  })
  whileReadable(socket, () => {
    try {
      const length = readSome(socket, scratch)
      if (length === 0) throw new Error('the client has gone')
      if (length !== WOULD_BLOCK) parser.push(Buffer.from(scratch.subarray(0, length)))
    } catch (error) {
      // Killing `sudo` must take its command along, as the command is in another session.
      if (pid) signalTree(pid, SIGKILL)
      finish({ error: toGuestError(error).message })
    }
  })
}

const bytesOf = (latin1: string) => Buffer.from(latin1, 'latin1')
/** As sudo does: the shell still expands variables, and nothing else. */
const forShell = (argv: string[]) => argv.map((word) => word.replace(/[^\w$\x80-\xff-]/g, '\\$&') || "''").join(' ')

function run(request: SudoRequest, stdio: number[], onExit: (answer: SudoAnswer) => void): number {
  const user = findUser(request.user)
  const gid = request.group === undefined ? user.gid : findGroup(request.group)
  if (gid === undefined) throw new BerthError('not_found', `unknown group ${request.group}`)
  const { shell, terminal } = request
  const env: Record<string, string> = { HOME: user.home, SHELL: user.shell, PATH: DEFAULT_PATH, ...request.env }
  Object.assign(env, { USER: user.name, LOGNAME: user.name }, request.setHome && { HOME: user.home })
  const argv = shell
    ? [
        shell === 'login' ? `-${basename(user.shell)}` : user.shell,
        ...(request.argv.length ? ['-c', forShell(request.argv)] : []),
      ]
    : request.argv
  const program = {
    path: shell ? user.shell : findExecutable(bytesOf(argv[0] ?? '').toString(), DEFAULT_PATH),
    argv: argv.map(bytesOf),
    env: Object.entries(env).map(([name, value]) => bytesOf(`${name}=${value}`)),
    stdio: terminal ? [terminal, ...stdio.slice(1)] : stdio,
  }
  if (terminal) chownSync(terminal, user.uid, -1)
  // As with sudo, the command stays where its caller is, even if its user could not go there.
  const cwd = shell === 'login' && existsSync(user.home) ? user.home : request.cwd
  return inDirectory(cwd, () => asUser({ uid: user.uid, gid, groups: user.groups }, () => start(program, onExit)))
}

/** A script with no `#!` line is the shell's to run, as for `execvp`. */
function start(program: Program, onExit: (answer: SudoAnswer) => void): number {
  try {
    return startChild(program, onExit)
  } catch (error) {
    if (!hasCode(error, 'ENOEXEC')) throw error
    return startChild({ ...program, path: '/bin/sh', argv: ['sh', program.path, ...program.argv.slice(1)] }, onExit)
  }
}
