import { randomUUID } from 'node:crypto'
import { link, mkdir, readdir, readFile, rename, rm, rmdir } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { hasCode } from '../common/errors.ts'
import { type Blobs, type Page, pageOf } from './blobs.ts'
import { readIfPresent, syncPath, writeSynced } from './durable-files.ts'

/** Each blob is a file. As in a bucket, a folder goes with its last blob. */
export class FolderBlobs implements Blobs {
  constructor(readonly name: string) {}

  get(key: string): Promise<Buffer | undefined> {
    return readIfPresent(join(this.name, key))
  }

  put(key: string, bytes: Buffer): Promise<void> {
    return this.#write(key, bytes, rename)
  }

  async putIfAbsent(key: string, bytes: Buffer): Promise<Buffer> {
    await this.#write(key, bytes, (from, to) =>
      link(from, to).catch((error) => (hasCode(error, 'EEXIST') ? undefined : Promise.reject(error))),
    )
    return readFile(join(this.name, key))
  }

  async remove(key: string): Promise<void> {
    await rm(join(this.name, key), { force: true })
    if (key.includes('/')) await rmdir(join(this.name, dirname(key))).catch(() => {})
  }

  async list(folder: string, page: Page = {}): Promise<string[]> {
    const names = readdir(join(this.name, folder))
    return pageOf(await names.catch((error) => (hasCode(error, 'ENOENT') ? [] : Promise.reject(error))), page)
  }

  async #write(key: string, bytes: Buffer, place: (from: string, to: string) => Promise<void>): Promise<void> {
    const [partial, path] = [join(this.name, `partial-${randomUUID()}`), join(this.name, key)]
    const attempt = async () => {
      await mkdir(dirname(path), { recursive: true, mode: 0o700 })
      await place(partial, path)
    }
    try {
      await writeSynced(partial, bytes)
      // The removal of a neighbour may take the folder away in between.
      await attempt().catch((error) => (hasCode(error, 'ENOENT') ? attempt() : Promise.reject(error)))
      const folders = key.split('/').map((_, depth, names) => join(this.name, ...names.slice(0, depth)))
      await Promise.all(folders.map(syncPath))
    } finally {
      await rm(partial, { force: true })
    }
  }
}
