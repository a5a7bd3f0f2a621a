import { constants, openSync } from 'node:fs'
import { check, libc, O_CLOEXEC } from './libc.ts'

const TCGETS = 0x5401
const TCSETS = 0x5402
const TIOCGPGRP = 0x540f
const TIOCGWINSZ = 0x5413
const TIOCSWINSZ = 0x5414
const TIOCGPTN = 0x8004_5430
const TIOCSPTLCK = 0x4004_5431
/** Where `struct termios` keeps the keys for interrupt, quit and suspend. */
const SIGNAL_KEYS = [17, 18, 27]

/** A new terminal that belongs to whoever this thread is acting as. Its master does not block. */
export function openTerminal(): { master: number; path: string } {
  const master = openSync('/dev/ptmx', constants.O_RDWR | constants.O_NOCTTY | constants.O_NONBLOCK | O_CLOEXEC)
  const word = new Int32Array(1)
  check(libc.ioctl(master, TIOCSPTLCK, word), 'unlock a terminal')
  check(libc.ioctl(master, TIOCGPTN, word), 'name a terminal')
  return { master, path: `/dev/pts/${word[0]}` }
}

export function setTerminalSize(fd: number, { cols, rows }: { cols: number; rows: number }): void {
  check(libc.ioctl(fd, TIOCSWINSZ, Uint16Array.of(rows, cols, 0, 0)), 'resize a terminal')
}

export function terminalSize(fd: number): { cols: number; rows: number } {
  const size = new Uint16Array(4)
  check(libc.ioctl(fd, TIOCGWINSZ, size), 'measure a terminal')
  return { rows: size[0] as number, cols: size[1] as number }
}

/** The process group in the foreground of the caller's controlling terminal, if `fd` is that terminal. */
export function foregroundGroup(fd: number): number | undefined {
  const group = new Int32Array(1)
  return libc.ioctl(fd, TIOCGPGRP, group) === 0 ? group[0] : undefined
}

/** Turns off a terminal's editing, echo, signals and translation. Returns how to undo that. */
export function makeRaw(fd: number): () => void {
  const saved = new Uint32Array(9)
  check(libc.ioctl(fd, TCGETS, saved), 'read terminal modes')
  const raw = saved.slice()
  const [input, output, local] = [0, 1, 3]
  raw[input] = raw[output] = raw[local] = 0
  // Older gVisor signals on these keys whatever the modes, but never looks for them in a carriage return.
  for (const key of SIGNAL_KEYS) new Uint8Array(raw.buffer)[key] = 0x0d
  check(libc.ioctl(fd, TCSETS, raw), 'set terminal modes')
  return () => void libc.ioctl(fd, TCSETS, saved)
}
