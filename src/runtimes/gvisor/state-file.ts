import { createReadStream, createWriteStream } from 'node:fs'
import { open, readFile, rename, stat, writeFile } from 'node:fs/promises'
import { pipeline } from 'node:stream/promises'
import { MiB } from '../../common/limits.ts'
import { findStructs, type Struct } from './state-objects.ts'

// Release 20240729 saves the kernel's state as a header and then each write with its length before it. An empty
// string, such as an extended attribute's value, gives a write of length 0, and its own restore fails on that.

const MAGIC_BYTES = 8
const HEADER_MAC_BYTES = 32
const LENGTH_BYTES = 4

const firstWrite = (start: Buffer) => MAGIC_BYTES + 8 + Number(start.readBigUInt64BE(MAGIC_BYTES)) + HEADER_MAC_BYTES

/** Where the empty writes are. Undefined for a file that is not framed like this, as later releases' are not. */
async function findEmptyWrites(path: string): Promise<number[] | undefined> {
  await using file = await open(path)
  const { size } = await file.stat()
  const block = Buffer.allocUnsafe(MiB)
  await file.read(block, 0, MAGIC_BYTES + 8, 0)
  const found: number[] = []
  let at = firstWrite(block)
  while (at + LENGTH_BYTES <= size) {
    const start = at
    const { bytesRead } = await file.read(block, 0, block.length, start)
    while (at + LENGTH_BYTES <= start + bytesRead) {
      const length = block.readUInt32BE(at - start)
      if (length === 0) found.push(at)
      at += LENGTH_BYTES + length
    }
  }
  return at === size ? found : undefined
}

/** What the file holds is unchanged, as an empty write adds nothing. */
async function dropWrites(path: string, gaps: number[]): Promise<void> {
  async function* rest() {
    let start = 0
    for (const gap of gaps) {
      if (gap > start) yield* createReadStream(path, { start, end: gap - 1 })
      start = gap + LENGTH_BYTES
    }
    yield* createReadStream(path, { start })
  }
  await pipeline(rest, createWriteStream(`${path}.new`))
  await rename(`${path}.new`, path)
}

const ENDPOINT = 'pkg/tcpip/transport/tcp.Endpoint'
const INTEREST = 'pkg/sentry/vfs.epollInterest'
const INTEREST_KEY = 'pkg/sentry/vfs.epollInterestKey'
const [SYN_SENT, SYN_RECEIVED, CONNECTING] = [2, 3, 14]
/** Reading more than this would hold up the worker for too long. */
const READ_AT_MOST = 256 * MiB

/** Copies what was written out of the file, or back into it. Returns its length. Most writes are of one byte. */
function transfer(file: Buffer, written: Buffer, direction: 'out' | 'back'): number {
  let index = 0
  for (let at = firstWrite(file); at < file.length; ) {
    const stop = at + LENGTH_BYTES + file.readUInt32BE(at)
    for (at += LENGTH_BYTES; at < stop; at++, index++) {
      if (direction === 'out') written[index] = file[at] as number
      else file[at] = written[index] as number
    }
  }
  return index
}

const offsetsOf = (structs: Struct[], type: string, field: string) =>
  structs.flatMap((struct) => (struct.type === type && struct.fields.get(field)) || [])

/**
 * Its restore also deadlocks on a socket in mid-handshake: that waits, on the one thread, for sockets yet to come.
 * A client is set back to just before its first packet, from where it starts again in the background. Nothing can
 * be done for a server's end.
 */
function restartHandshakes(written: Buffer, structs: Struct[]): { mended: number; isInDoubt: boolean } {
  const states = offsetsOf(structs, ENDPOINT, 'state')
  const clients = states.filter((at) => written[at] === SYN_SENT)
  for (const at of clients) written[at] = CONNECTING
  return { mended: clients.length, isInDoubt: clients.length > 0 || states.some((at) => written[at] === SYN_RECEIVED) }
}

/**
 * And it saves epoll interests that were deleted, if a live one still has a stale link to them. Once restored they
 * report events, with pointers that their program has long freed. Each is left with no event to wait for.
 */
function silenceDeletedInterests(written: Buffer, structs: Struct[]): number {
  const live = new Set(structs.map(({ leadsTo }) => leadsTo))
  const deleted = structs.filter(({ object }) => !live.has(object))
  const masks = offsetsOf(deleted, INTEREST, 'mask')
  for (let at of masks) {
    // Zero, as a varint of the same length.
    while ((written[at] as number) >= 0x80) written[at++] = 0x80
    written[at] = 0
  }
  return masks.length
}

/** Returns whether the file may still fail to restore. */
async function mendObjects(path: string): Promise<boolean> {
  if ((await stat(path)).size > READ_AT_MOST) return true
  const file = await readFile(path)
  const room = Buffer.allocUnsafe(file.length)
  const written = room.subarray(0, transfer(file, room, 'out'))
  const structs = findStructs(written, [ENDPOINT, INTEREST, INTEREST_KEY])
  const { mended, isInDoubt } = restartHandshakes(written, structs)
  if (mended + silenceDeletedInterests(written, structs) > 0) {
    transfer(file, written, 'back')
    await writeFile(path, file)
  }
  return isInDoubt
}

/** Mends what can be mended. Returns why the file may still fail to restore, if it may. */
export async function mendStateFile(path: string): Promise<string | undefined> {
  const gaps = await findEmptyWrites(path)
  if (!gaps) return undefined
  if (gaps.length > 0) await dropWrites(path, gaps)
  if (!(await mendObjects(path))) return undefined
  return "a TCP connection in it stays half made, as when a server's backlog is full, and gVisor 20240729 cannot restore that"
}
