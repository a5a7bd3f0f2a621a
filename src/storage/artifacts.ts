import { createHash, randomUUID } from 'node:crypto'
import { createReadStream, existsSync } from 'node:fs'
import { chmod, copyFile, link, mkdir, readdir, rename, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError, hasCode } from '../common/errors.ts'
import { syncPath } from './durable-files.ts'

/** Immutable folders named by their contents: images, agent builds and runtime binaries. Snapshots pin them. */
export class Artifacts {
  constructor(private readonly root: string) {}

  has(digest: string): boolean {
    return existsSync(join(this.root, digest))
  }

  folder(digest: string, what: string): string {
    if (!this.has(digest))
      throw new BerthError('snapshot_unusable', `the ${what} ${digest} is missing from ${this.root}`)
    return join(this.root, digest)
  }

  /** Lets `fill` write files into a new folder, and files that under its digest. */
  async create(fill: (folder: string) => Promise<unknown>): Promise<string> {
    return this.#publish(async (folder) => {
      await fill(folder)
      const hash = createHash('sha256')
      for (const name of (await readdir(folder)).sort()) {
        const content = createHash('sha256')
        for await (const bytes of createReadStream(join(folder, name), { highWaterMark: 1 << 20 }))
          content.update(bytes)
        hash.update(`${content.digest('hex')} ${name}\n`)
      }
      return hash.digest('hex')
    })
  }

  /** Takes an artifact from another store. */
  async adopt(digest: string, source: Artifacts): Promise<void> {
    if (this.has(digest)) return
    const from = source.folder(digest, 'artifact')
    await this.#publish(async (folder) => {
      for (const name of await readdir(from)) await share(join(from, name), join(folder, name))
      return digest
    })
  }

  async #publish(fill: (folder: string) => Promise<string>): Promise<string> {
    const folder = join(this.root, `partial-${randomUUID()}`)
    await mkdir(folder, { recursive: true })
    try {
      const digest = await fill(folder)
      for (const path of [...(await readdir(folder)).map((name) => join(folder, name)), folder]) {
        await chmod(path, 0o755)
        await syncPath(path)
      }
      await rename(folder, join(this.root, digest)).catch((error) => {
        if (!hasCode(error, 'ENOTEMPTY', 'EEXIST')) throw error
      })
      await syncPath(this.root)
      return digest
    } finally {
      await rm(folder, { recursive: true, force: true })
    }
  }
}

/** Artifacts never change, so one copy can serve every store on a file system. */
export const share = (from: string, to: string) =>
  link(from, to).catch((error) => (hasCode(error, 'EXDEV') ? copyFile(from, to) : Promise.reject(error)))
