import { ptr } from 'bun:ffi'
import { constants as files } from 'node:fs'
import { constants } from 'node:os'
import { check, cString, libc, O_CLOEXEC, O_NONBLOCK, systemError } from './libc.ts'

export interface Credentials {
  uid: number
  gid: number
  groups: number[]
}

const SYS_SETGROUPS = 116
const SYS_SETRESUID = 117
const SYS_SETRESGID = 119
const SYS_CAPGET = 125
const SYS_CAPSET = 126
const CAP_SYS_ADMIN = 1 << 21
const groupList = new Uint32Array(1024)

/** The call's version and thread, and then two words each of the effective, permitted and inheritable sets. */
const capabilities = Uint32Array.of(0x2008_0522, 0, 0, 0, 0, 0, 0, 0)
const EFFECTIVE = 2
/** Root can always start a command, if only to end a fork bomb. */
let isLimited = false
const capabilityCall = (call: number) =>
  check(libc.syscall(call, ptr(capabilities), ptr(capabilities, 8), 0), 'capabilities')

/** Bun starts threads whenever it likes, and aborts if it cannot. So only a spawn is held to the limit on processes. */
function setExemption(isExempt: boolean): void {
  const effective = capabilities[EFFECTIVE] as number
  capabilities[EFFECTIVE] = isExempt
    ? effective | (CAP_SYS_ADMIN & (capabilities[EFFECTIVE + 1] as number))
    : effective & ~CAP_SYS_ADMIN
  capabilityCall(SYS_CAPSET)
}

/**
 * Runs `work` with this thread alone acting as the user, so that what it opens and spawns is the user's own.
 * These are bare system calls because libc's would stop every thread. Root stays only as the saved uid, which
 * an exec discards.
 */
export function asUser<T>({ uid, gid, groups }: Credentials, work: () => T): T {
  groupList.set(groups)
  try {
    check(libc.syscall(SYS_SETGROUPS, groups.length, ptr(groupList), 0), 'setgroups')
    check(libc.syscall(SYS_SETRESGID, gid, gid, gid), 'setresgid')
    check(libc.syscall(SYS_SETRESUID, uid, uid, 0), 'setresuid')
    capabilityCall(SYS_CAPGET)
    setExemption(true)
    isLimited = uid !== 0
    return work()
  } finally {
    check(libc.syscall(SYS_SETRESUID, 0, 0, 0), 'setresuid')
    check(libc.syscall(SYS_SETRESGID, 0, 0, 0), 'setresgid')
  }
}

/** Runs `work` in a directory, and then goes back to the root. */
export function inDirectory<T>(path: string, work: () => T): T {
  check(libc.chdir(cString(path)), `enter ${path}`)
  try {
    return work()
  } finally {
    libc.chdir(cString('/'))
  }
}

export interface Program {
  path: string
  argv: (string | Buffer)[]
  env: (string | Buffer)[]
  /** Entered as the user. Without it, the program starts where its parent is. */
  cwd?: string
  /** For each of the three: a descriptor, or a path to open. A terminal opened so becomes the controlling one. */
  stdio: (number | string)[]
}

const SPAWN_DEFAULT_SIGNALS = 0x04
const SPAWN_EMPTY_MASK = 0x08
const SPAWN_NEW_SESSION = 0x80
const LONGEST_STRING = 128 * 1024

/** A NULL-ended array of pointers, followed in the same memory by the strings they point to. */
function stringArray(strings: (string | Buffer)[]): Buffer {
  const parts = strings.map(cString)
  // gVisor would call this a name that is too long.
  if (parts.some(({ length }) => length > LONGEST_STRING)) throw systemError('start a program', constants.errno.E2BIG)
  const table = Buffer.alloc((parts.length + 1) * 8)
  const block = Buffer.concat([table, ...parts])
  let address = ptr(block) + table.length
  for (const [index, part] of parts.entries()) {
    block.writeBigUInt64LE(BigInt(address), index * 8)
    address += part.length
  }
  return block
}

/** Starts a program in a session of its own, with one exec and no helper. Call it inside `asUser`, and reap it. */
export function spawnSession(program: Program): number {
  const attributes = Buffer.alloc(512)
  libc.posix_spawnattr_init(attributes)
  libc.posix_spawnattr_setflags(attributes, SPAWN_DEFAULT_SIGNALS | SPAWN_EMPTY_MASK | SPAWN_NEW_SESSION)
  libc.posix_spawnattr_setsigdefault(attributes, Buffer.alloc(128, 0xff))
  const actions = Buffer.alloc(128)
  libc.posix_spawn_file_actions_init(actions)
  try {
    for (const [fd, source] of program.stdio.entries()) {
      if (typeof source === 'number') libc.posix_spawn_file_actions_adddup2(actions, source, fd)
      else libc.posix_spawn_file_actions_addopen(actions, fd, cString(source), files.O_RDWR, 0)
    }
    if (program.cwd) libc.posix_spawn_file_actions_addchdir_np(actions, cString(program.cwd))
    const pid = new Int32Array(1)
    const { path, argv, env } = program
    const [file, words, variables] = [cString(path), stringArray(argv), stringArray(env)]
    setExemption(!isLimited)
    const failure = libc.posix_spawn(pid, file, actions, attributes, words, variables)
    setExemption(true)
    if (failure) throw systemError(`start ${path}`, failure)
    return pid[0] as number
  } finally {
    libc.posix_spawn_file_actions_destroy(actions)
  }
}

export const { SIGKILL, SIGSTOP, SIGCONT, SIGWINCH } = constants.signals

/** A negative PID names a process group; -1, every other process. A target that is gone is no error. */
export function signal(pid: number, number: number): void {
  libc.kill(pid, number)
}

const SIGACTION_BYTES = 152
const SIG_IGN = 1n

/** Programs that `spawnSession` starts do not inherit this. */
export function ignoreSignals(...names: NodeJS.Signals[]): void {
  const action = Buffer.alloc(SIGACTION_BYTES)
  action.writeBigUInt64LE(SIG_IGN)
  for (const name of names) check(libc.sigaction(constants.signals[name], action, null), 'sigaction')
}

export type ExitStatus = { code: number } | { signal: number }

const WNOHANG = 1

/** Collects every child that has ended. Only for a process that starts none through Bun. */
export function* reapChildren(): Generator<[pid: number, status: ExitStatus]> {
  const word = new Int32Array(1)
  for (let pid = libc.waitpid(-1, word, WNOHANG); pid > 0; pid = libc.waitpid(-1, word, WNOHANG)) {
    const status = word[0] as number
    yield [pid, status & 0x7f ? { signal: status & 0x7f } : { code: (status >> 8) & 0xff }]
  }
}

const SA_SIGINFO_RESTART_NOCLDSTOP = 0x4n | 0x1000_0000n | 0x1n

/**
 * A descriptor that turns readable when a child ends. A signalfd would need the signal blocked in Bun's own
 * threads, and older gVisor has no pidfd. So the handler is libc's `eventfd_write(fd, value)` itself: the kernel
 * calls it with the signal's number, where the eventfd is placed, and a pointer, which is never zero.
 */
export function childExitDescriptor(): number {
  const { SIGCHLD } = constants.signals
  if (libc.fcntl(SIGCHLD, 1, 0) >= 0) throw new Error(`descriptor ${SIGCHLD} is already in use`)
  check(libc.dup3(check(libc.eventfd(0, O_CLOEXEC | O_NONBLOCK), 'eventfd'), SIGCHLD, O_CLOEXEC), 'dup3')
  const action = Buffer.alloc(SIGACTION_BYTES)
  action.writeBigUInt64LE(BigInt(libc.dlsym(null, cString('eventfd_write')) ?? 0), 0)
  action.writeBigUInt64LE(SA_SIGINFO_RESTART_NOCLDSTOP, 136)
  check(libc.sigaction(SIGCHLD, action, null), 'sigaction')
  return SIGCHLD
}
