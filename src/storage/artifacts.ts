import { createHash, randomUUID } from 'node:crypto'
import { createReadStream, existsSync } from 'node:fs'
import { chmod, copyFile, link, mkdir, readdir, rename, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError, hasCode } from '../common/errors.ts'
import { syncPath } from './durable-files.ts'

/** Immutable folders named by their contents: images, agent builds and runtime binaries. Snapshots pin them. */
export class Artifacts {
  /** `fetched` is where to look for what this one lacks. */
  constructor(
    private readonly root: string,
    private readonly fetched?: Artifacts,
  ) {}

  has(digest: string): boolean {
    return existsSync(join(this.root, digest))
  }

  folder(digest: string, what: string): string {
    if (this.has(digest)) return join(this.root, digest)
    if (this.fetched) return this.fetched.folder(digest, what)
    throw new BerthError('snapshot_unusable', `the ${what} ${digest} is missing from ${this.root}`)
  }

  /** Lets `fill` write files into a new folder, and files that under its digest. */
  async create(fill: (folder: string) => Promise<unknown>): Promise<string> {
    return this.put(async (folder) => {
      await fill(folder)
      return digestOfFolder(folder)
    })
  }

  /** Takes an artifact from another store. */
  async adopt(digest: string, source: Artifacts): Promise<void> {
    if (this.has(digest)) return
    const from = source.folder(digest, 'artifact')
    await this.put(async (folder) => {
      for (const name of await readdir(from)) await share(join(from, name), join(folder, name))
      return digest
    })
  }

  remove(digest: string): Promise<void> {
    return rm(join(this.root, digest), { recursive: true, force: true })
  }

  /** `fill` returns the digest, which it vouches for. A copy that is there already is mended, as it may be in use. */
  async put(fill: (folder: string) => Promise<string>): Promise<string> {
    const folder = join(this.root, `partial-${randomUUID()}`)
    await mkdir(folder, { recursive: true })
    try {
      const digest = await fill(folder)
      for (const path of [...(await readdir(folder)).map((name) => join(folder, name)), folder]) {
        await chmod(path, 0o755)
        await syncPath(path)
      }
      const target = join(this.root, digest)
      await rename(folder, target).catch(async (error) => {
        if (!hasCode(error, 'ENOTEMPTY', 'EEXIST')) throw error
        if ((await digestOfFolder(target)) !== digest) await mend(target, folder)
      })
      await syncPath(this.root)
      return digest
    } finally {
      await rm(folder, { recursive: true, force: true })
    }
  }
}

async function mend(target: string, sound: string): Promise<void> {
  const names = await readdir(sound)
  for (const name of await readdir(target)) if (!names.includes(name)) await rm(join(target, name))
  for (const name of names) await rename(join(sound, name), join(target, name))
}

export async function digestOfFolder(folder: string): Promise<string> {
  const hash = createHash('sha256')
  for (const name of (await readdir(folder)).sort()) {
    const content = createHash('sha256')
    for await (const bytes of createReadStream(join(folder, name), { highWaterMark: 1 << 20 })) content.update(bytes)
    hash.update(`${content.digest('hex')} ${name}\n`)
  }
  return hash.digest('hex')
}

/** Artifacts never change, so one copy can serve every store on a file system. */
export const share = (from: string, to: string) =>
  link(from, to).catch((error) => (hasCode(error, 'EXDEV') ? copyFile(from, to) : Promise.reject(error)))
