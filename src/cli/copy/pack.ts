import { createReadStream, lstatSync, readdirSync, readFileSync, readlinkSync } from 'node:fs'
import { join } from 'node:path'
import { pipeline } from 'node:stream/promises'
import { type Header, type Pack, pack } from 'tar-stream'
import { KiB } from '../../common/limits.ts'
import type { Tally } from './tally.ts'

const READ_WHOLE = 256 * KiB

const addEntry = (archive: Pack, header: Partial<Header> & { name: string }, bytes = Buffer.alloc(0)) =>
  new Promise<void>((resolve, reject) => {
    archive.entry(header, bytes, (error) => (error ? reject(error) : resolve())).on('error', reject)
  })

async function add(archive: Pack, path: string, name: string, tally: Tally): Promise<void> {
  const stats = lstatSync(path)
  const header = { name, mode: stats.mode & 0o7777, mtime: new Date(Math.max(stats.mtimeMs, 0)) }
  if (stats.isDirectory()) {
    // Contents alone leave the folder that they go into as it is.
    if (name !== '.') await addEntry(archive, { ...header, type: 'directory' })
    for (const child of readdirSync(path)) await add(archive, `${path}/${child}`, join(name, child), tally)
    return
  }
  if (stats.isSymbolicLink()) await addEntry(archive, { ...header, type: 'symlink', linkname: readlinkSync(path) })
  else if (!stats.isFile()) return tally.skip(path)
  else if (stats.size <= READ_WHOLE) await addEntry(archive, header, readFileSync(path))
  else {
    const bytes = createReadStream(path, { end: stats.size - 1, highWaterMark: READ_WHOLE })
    await pipeline(bytes, archive.entry({ ...header, size: stats.size }))
  }
  tally.addFile()
}

/** A tar archive of a file or a folder, under the name that it is to have. The name `.` gives a folder's contents. */
export function packed(path: string, name: string, tally: Tally): AsyncIterable<Buffer> {
  const archive = pack({ highWaterMark: READ_WHOLE })
  add(archive, path, name, tally).then(
    () => archive.finalize(),
    (error) => archive.destroy(error),
  )
  return archive as AsyncIterable<Buffer>
}
