import { createReadStream, createWriteStream } from 'node:fs'
import { open, readFile, rename, stat, writeFile } from 'node:fs/promises'
import { pipeline } from 'node:stream/promises'
import { MiB } from '../../common/limits.ts'
import { fieldOffsets } from './state-objects.ts'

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
const HANDSHAKE = 'pkg/tcpip/transport/tcp.handshake'
const [SYN_SENT, SYN_RECEIVED, CONNECTING] = [2, 3, 14]
/** Reading more than this would hold up the worker for too long. */
const READ_AT_MOST = 256 * MiB

/** Calls `visit` with the place of each byte that was written, in order. */
function eachByte(file: Buffer, visit: (at: number, index: number) => void): void {
  for (let at = firstWrite(file), index = 0; at < file.length; ) {
    const stop = at + LENGTH_BYTES + file.readUInt32BE(at)
    for (at += LENGTH_BYTES; at < stop; ) visit(at++, index++)
  }
}

/**
 * Its restore also deadlocks on a socket in mid-handshake: that waits, on the one thread, for sockets yet to come.
 * A client is set back to just before its first packet, from where it starts again in the background. Nothing can
 * be done for a server's end. Returns whether there was either.
 */
async function restartHandshakes(path: string): Promise<boolean> {
  if ((await stat(path)).size > READ_AT_MOST) return true
  const file = await readFile(path)
  if (!file.includes(HANDSHAKE)) return false
  const written = Buffer.allocUnsafe(file.length)
  let length = 0
  eachByte(file, (at) => (written[length++] = file[at] as number))
  const states = fieldOffsets(written.subarray(0, length), ENDPOINT, 'state')
  const clients = new Set(states.filter((at) => written[at] === SYN_SENT))
  if (clients.size === 0) return states.some((at) => written[at] === SYN_RECEIVED)
  eachByte(file, (at, index) => clients.has(index) && file.writeUInt8(CONNECTING, at))
  await writeFile(path, file)
  return true
}

/** Mends what can be mended. Returns why the file may still fail to restore, if it may. */
export async function mendStateFile(path: string): Promise<string | undefined> {
  const gaps = await findEmptyWrites(path)
  if (!gaps) return undefined
  if (gaps.length > 0) await dropWrites(path, gaps)
  if (!(await restartHandshakes(path))) return undefined
  return "a TCP connection in it stays half made, as when a server's backlog is full, and gVisor 20240729 cannot restore that"
}
