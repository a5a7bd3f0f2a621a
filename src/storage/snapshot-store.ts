import { link, mkdir, open, readdir, readFile, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError, hasCode, messageOf } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { parse, parseJson } from '../common/parse.ts'
import { SnapshotId } from '../wire/cluster-calls.ts'
import { chunksOf } from './chunker.ts'
import { readIfPresent, replaceFile, syncPath, writeSynced } from './durable-files.ts'
import { MANIFEST_FORMAT, Manifest, type Pins } from './manifest.ts'

const MANIFEST = 'manifest.json'
const WIDTH = 8

const sha256 = async (bytes: Uint8Array) =>
  Buffer.from(await crypto.subtle.digest('SHA-256', bytes as Uint8Array<ArrayBuffer>)).toString('hex')

const unusable = (id: string, why: string) => new BerthError('snapshot_unusable', `snapshot ${id} is damaged: ${why}`)

/**
 * Snapshots in a folder: each is a manifest and zstd chunks named by digest. A chunk that the previous snapshot
 * has is a hard link to it. So the file system counts references, removing one snapshot cannot hurt another, and
 * nothing is shared between unrelated sandboxes, whose owners could otherwise probe for each other's data.
 */
export class SnapshotStore {
  constructor(private readonly root: string) {}

  /** The digest of a snapshot's manifest, if the snapshot is complete. It is then durable too. */
  async digestOf(id: string): Promise<string | undefined> {
    const manifest = await readIfPresent(join(this.root, id, MANIFEST))
    if (!manifest) return undefined
    // Its writer may have died between naming the manifest and syncing the folders.
    for (const folder of [join(this.root, id), this.root]) await syncPath(folder)
    return sha256(manifest)
  }

  /** Stores the files in `source`, and returns the manifest's digest once all is on disk. */
  async save(id: string, source: string, pins: Pins, previous: string | undefined): Promise<string> {
    try {
      await this.drop(id)
      await mkdir(join(this.root, id), { mode: 0o700 })
      const manifest: Manifest = { format: MANIFEST_FORMAT, pins, files: {} }
      const stored = new Set<string>()
      for (const name of await readdir(source)) {
        await using file = await open(join(source, name))
        const { size } = await file.stat()
        const chunks: Manifest['files'][string]['chunks'] = []
        manifest.files[name] = { size, chunks }
        await inParallel(chunksOf(file, size), WIDTH, async ({ offset, bytes }) => {
          const entry: (typeof chunks)[number] = [offset, '', bytes.length]
          chunks.push(entry)
          const digest = await sha256(bytes)
          entry[1] = digest
          if (stored.has(digest)) return
          stored.add(digest)
          await this.#store(id, digest, bytes, previous)
        })
      }
      const text = Buffer.from(JSON.stringify(manifest))
      await syncPath(join(this.root, id))
      await replaceFile(join(this.root, id, MANIFEST), text)
      await syncPath(this.root)
      return await sha256(text)
    } catch (error) {
      await this.drop(id)
      throw error
    }
  }

  async manifest({ id, digest }: { id: string; digest: string }): Promise<Manifest> {
    const text = await readIfPresent(join(this.root, id, MANIFEST))
    if (!text) throw unusable(id, 'its manifest is missing')
    if ((await sha256(text)) !== digest) throw unusable(id, 'its manifest does not match its digest')
    return parse(Manifest, parseJson(text, 'a manifest'), `snapshot ${id}`, 'snapshot_unusable')
  }

  /** Writes the snapshot's files into `target`, checking every chunk. */
  async load(id: string, manifest: Manifest, target: string): Promise<void> {
    for (const [name, { size, chunks }] of Object.entries(manifest.files)) {
      await using file = await open(join(target, name), 'wx', 0o600)
      await file.truncate(size)
      await inParallel(chunks, WIDTH, async ([position, digest, length]) => {
        const bytes = await this.#read(id, digest).catch((error) => {
          throw unusable(
            id,
            `chunk ${digest} ${hasCode(error, 'ENOENT') ? 'is missing' : `is unreadable (${messageOf(error)})`}`,
          )
        })
        if ((await sha256(bytes)) !== digest) throw unusable(id, `chunk ${digest} does not match its digest`)
        for (let at = 0; at < length; ) at += (await file.write(bytes, at, length - at, position + at)).bytesWritten
      })
    }
  }

  async list(): Promise<string[]> {
    return (await readdir(this.root)).filter((name) => SnapshotId.safeParse(name).success).sort()
  }

  async drop(id: string): Promise<void> {
    // The manifest goes first: what has one is taken to be complete.
    await rm(join(this.root, id, MANIFEST), { force: true })
    await rm(join(this.root, id), { recursive: true, force: true })
  }

  async #read(id: string, digest: string): Promise<Buffer> {
    return Bun.zstdDecompress(await readFile(join(this.root, id, digest)))
  }

  async #store(id: string, digest: string, bytes: Buffer, previous: string | undefined): Promise<void> {
    const path = join(this.root, id, digest)
    if (!previous || !(await this.#reuse(previous, digest, bytes, path))) {
      await writeSynced(path, await Bun.zstdCompress(bytes, { level: 1 }))
    }
  }

  /** The old chunk is read back first. If it had rotted, a link would spoil the only copy that is about to remain. */
  async #reuse(previous: string, digest: string, bytes: Buffer, path: string): Promise<boolean> {
    try {
      if (!bytes.equals(await this.#read(previous, digest))) return false
      await link(join(this.root, previous, digest), path)
      return true
    } catch {
      return false
    }
  }
}
