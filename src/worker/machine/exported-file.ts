import { open } from 'node:fs/promises'
import { BerthError } from '../../common/errors.ts'
import { MINUTE, MiB } from '../../common/limits.ts'
import { readToEnd, type Stream, type StreamRecord } from '../../wire/stream.ts'

const EXPORT_DEADLINE = 10 * MINUTE
const WRITE_BATCH = MiB

interface Terms {
  maxBytes: number
  /** Why more is refused. */
  tooLarge: string
  /** What the file keeps of a record. */
  encode(record: StreamRecord): Buffer
}

/** Writes what a guest exports to a new file, and returns its size. The host never looks inside. */
export async function receiveExport(stream: Stream, path: string, terms: Terms): Promise<number> {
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
    await readToEnd(stream, async (record) => {
      const bytes = terms.encode(record)
      if (bytes.length > 0) batch.push(bytes)
      total += bytes.length
      if (total > terms.maxBytes) throw new BerthError('too_large', terms.tooLarge)
      if (total - written >= WRITE_BATCH) await flush()
    })
    await flush()
    return total
  } finally {
    clearTimeout(deadline)
    stream.abort(new Error('the export has finished'))
  }
}
