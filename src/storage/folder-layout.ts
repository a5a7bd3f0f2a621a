import { link, mkdir, readdir, readFile, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { hasCode, messageOf } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { SnapshotId } from '../wire/cluster-calls.ts'
import { type Page, pageOf } from './blobs.ts'
import { readIfPresent, replaceFile, syncPath, writeSynced } from './durable-files.ts'
import { compress, type Layout, type SnapshotWriter, type UseChunk, WIDTH } from './layout.ts'
import type { Manifest } from './manifest.ts'

const MANIFEST = 'manifest.json'

/**
 * Each snapshot is a folder with its manifest, and its chunks named by digest. A chunk that the previous snapshot
 * has is a hard link to it, so the file system counts the references.
 */
export class FolderLayout implements Layout {
  constructor(private readonly root: string) {}

  async begin(id: string, previous: string | undefined): Promise<SnapshotWriter> {
    const folder = join(this.root, id)
    await this.drop(id)
    await mkdir(folder, { mode: 0o700 })
    return {
      add: async (digest, bytes) => {
        const path = join(folder, digest)
        if (previous && (await reuse(join(this.root, previous, digest), bytes, path))) return
        await writeSynced(path, await compress(bytes))
      },
      commit: async (manifest) => {
        const text = Buffer.from(JSON.stringify(manifest))
        await syncPath(folder)
        await replaceFile(join(folder, MANIFEST), text)
        await syncPath(this.root)
        return text
      },
    }
  }

  manifest(id: string): Promise<Buffer | undefined> {
    return readIfPresent(join(this.root, id, MANIFEST))
  }

  async sync(id: string): Promise<void> {
    for (const folder of [join(this.root, id), this.root]) await syncPath(folder)
  }

  read(id: string, _: Manifest, digests: string[], use: UseChunk): Promise<void> {
    const why = (error: unknown) => (hasCode(error, 'ENOENT') ? 'is missing' : `is unreadable (${messageOf(error)})`)
    return inParallel(digests, WIDTH, async (digest) =>
      use(digest, await readFile(join(this.root, id, digest)).catch(why)),
    )
  }

  async list(page: Page): Promise<string[]> {
    const ids = (await readdir(this.root)).filter((name) => SnapshotId.safeParse(name).success)
    return pageOf(ids, page)
  }

  async drop(id: string): Promise<void> {
    // The manifest goes first: what has one is taken to be complete.
    await rm(join(this.root, id, MANIFEST), { force: true })
    await rm(join(this.root, id), { recursive: true, force: true })
  }
}

/** The old chunk is read back first. If it had rotted, a link would spoil the only copy that is about to remain. */
async function reuse(old: string, bytes: Buffer, path: string): Promise<boolean> {
  try {
    if (!bytes.equals(await Bun.zstdDecompress(await readFile(old)))) return false
    await link(old, path)
    return true
  } catch {
    return false
  }
}
