import { closeSync, constants, fstatSync, openSync, readSync } from 'node:fs'
import { BerthError } from '../../common/errors.ts'
import { O_CLOEXEC } from '../../linux/libc.ts'
import type { FileHead } from '../../wire/guest-messages.ts'
import type { Arguments } from '../../wire/operations.ts'
import { Kind, type Stream } from '../../wire/stream.ts'
import { isKernelFile } from './entries.ts'
import { pathOf } from './tree.ts'

/** Opening a FIFO must not stop the agent. */
const READ_FLAGS = constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOCTTY | O_CLOEXEC

/** Sends the bytes from `start` up to `end` or the end of the file, and returns where it stopped. */
export async function sendBytes(stream: Stream, fd: number, start: number, end: number): Promise<number> {
  let at = start
  while (at < end) {
    if (at > start) await stream.writable()
    const length = stream.writeFrom(Kind.bytes, end - at, (into) => readSync(fd, into, 0, into.length, at))
    if (length === 0) break
    at += length
  }
  return at
}

export async function readFile(args: Arguments['readFile'], stream: Stream): Promise<void> {
  const path = pathOf(args)
  const fd = openSync(path, READ_FLAGS)
  try {
    const stats = fstatSync(fd)
    if (!stats.isFile()) {
      throw new BerthError(
        'invalid_argument',
        `${path} is ${stats.isDirectory() ? 'a directory' : 'not a regular file'}`,
      )
    }
    const head: FileHead = { modified: stats.mtimeMs }
    // Files under /proc and /sys have no blocks, and a size that says nothing.
    if (stats.blocks > 0 || !isKernelFile(path)) head.size = stats.size
    if (args.range && head.size) {
      const start = args.range.start < 0 ? Math.max(0, head.size + args.range.start) : args.range.start
      head.range = { start, end: Math.max(start, Math.min(args.range.end ?? Infinity, head.size)) }
    }
    stream.send(head)
    const end = head.range?.end ?? head.size
    const stopped = await sendBytes(stream, fd, head.range?.start ?? 0, end ?? Infinity)
    if (end !== undefined && stopped < end)
      throw new BerthError('wrong_state', `${path} shrank while it was being read`)
  } finally {
    closeSync(fd)
  }
}
