import { createReadStream } from 'node:fs'
import { open } from 'node:fs/promises'
import { BerthError } from '../../common/errors.ts'
import { MINUTE } from '../../common/limits.ts'
import { encodeFrame, FrameParser, FrameType, payloadOf, tagOf } from '../../wire/frame.ts'
import { type Kind, readToEnd, type Stream } from '../../wire/stream.ts'

// An exported disk is the agent's records, kept as frames. The host never looks inside them.

export const DISK_FILE = 'disk.records'
const EXPORT_DEADLINE = 10 * MINUTE
const WRITE_BATCH = 1 << 20

export async function receiveDisk(stream: Stream, path: string, maxBytes: number): Promise<void> {
  const late = new BerthError('deadline_exceeded', 'the sandbox took too long to export its disk')
  const deadline = setTimeout(() => stream.abort(late), EXPORT_DEADLINE)
  try {
    await using file = await open(path, 'wx', 0o600)
    const batch: Buffer[] = []
    let [total, written] = [0, 0]
    const flush = async () => {
      await file.writeFile(Buffer.concat(batch.splice(0)))
      written = total
    }
    await readToEnd(stream, async ({ kind, payload }) => {
      const frame = encodeFrame(FrameType.data, 0, { tag: kind, payload })
      batch.push(frame)
      total += frame.length
      if (total > maxBytes) throw new BerthError('too_large', "the sandbox's files are larger than twice its disk")
      if (total - written >= WRITE_BATCH) await flush()
    })
    await flush()
  } finally {
    clearTimeout(deadline)
    stream.abort(new Error('the export has finished'))
  }
}

export async function sendDisk(path: string, stream: Stream): Promise<void> {
  const parser = new FrameParser((frame) => stream.write(tagOf(frame) as Kind, payloadOf(frame)))
  for await (const bytes of createReadStream(path, { highWaterMark: WRITE_BATCH })) {
    parser.push(bytes)
    await stream.writable()
  }
}
