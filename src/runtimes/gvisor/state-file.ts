import { createReadStream, createWriteStream } from 'node:fs'
import { open, rename } from 'node:fs/promises'
import { pipeline } from 'node:stream/promises'
import { MiB } from '../../common/limits.ts'

// Release 20240729 saves the kernel's state as a header and then each write with its length before it. An empty
// string, such as an extended attribute's value, gives a write of length 0, and its own restore fails on that.

const MAGIC_BYTES = 8
const HEADER_MAC_BYTES = 32
const LENGTH_BYTES = 4

/** Where the empty writes are. There are none in a file that is not framed like this, as later releases' are not. */
async function findEmptyWrites(path: string): Promise<number[]> {
  await using file = await open(path)
  const { size } = await file.stat()
  const block = Buffer.allocUnsafe(MiB)
  await file.read(block, 0, 8, MAGIC_BYTES)
  const found: number[] = []
  let at = MAGIC_BYTES + 8 + Number(block.readBigUInt64BE()) + HEADER_MAC_BYTES
  while (at + LENGTH_BYTES <= size) {
    const start = at
    const { bytesRead } = await file.read(block, 0, block.length, start)
    while (at + LENGTH_BYTES <= start + bytesRead) {
      const length = block.readUInt32BE(at - start)
      if (length === 0) found.push(at)
      at += LENGTH_BYTES + length
    }
  }
  return at === size ? found : []
}

/** Makes a state file restorable. What it holds is unchanged, as an empty write adds nothing. */
export async function dropEmptyWrites(path: string): Promise<void> {
  const gaps = await findEmptyWrites(path)
  if (gaps.length === 0) return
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
