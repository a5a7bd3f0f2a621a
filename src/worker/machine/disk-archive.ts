import { createReadStream } from 'node:fs'
import { MiB } from '../../common/limits.ts'
import { countGarbage } from '../../wire/buffers.ts'
import { encodeFrame, FrameParser, FrameType, payloadOf, tagOf } from '../../wire/frame.ts'
import type { Kind, Stream } from '../../wire/stream.ts'
import { receiveExport } from './exported-file.ts'

// An exported disk is the agent's records, kept as frames.

export const DISK_FILE = 'disk.records'

export const receiveDisk = (stream: Stream, path: string, maxBytes: number) =>
  receiveExport(stream, path, {
    maxBytes,
    tooLarge: "the sandbox's files are larger than twice its disk",
    encode: ({ kind, payload }) => encodeFrame(FrameType.data, 0, { tag: kind, payload }),
  })

export async function sendDisk(path: string, stream: Stream): Promise<void> {
  const parser = new FrameParser((frame) => stream.write(tagOf(frame) as Kind, payloadOf(frame)))
  for await (const bytes of createReadStream(path, { highWaterMark: MiB })) {
    parser.push(bytes)
    countGarbage(bytes.length)
    await stream.writable()
  }
}
