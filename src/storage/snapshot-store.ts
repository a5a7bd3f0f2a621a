import { type FileHandle, open, readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError, hasCode, messageOf } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { parse, parseJson } from '../common/parse.ts'
import type { Page } from './blobs.ts'
import { chunksOf } from './chunker.ts'
import { sha256 } from './digest.ts'
import { writeAt } from './durable-files.ts'
import { type Layout, WIDTH } from './layout.ts'
import { MANIFEST_FORMAT, Manifest, type Pins } from './manifest.ts'

const unusable = (id: string, why: string) => new BerthError('snapshot_unusable', `snapshot ${id} is damaged: ${why}`)

/** Turns a guest's saved files into a manifest and chunks named by digest, and back again with every byte checked. */
export class SnapshotStore {
  constructor(private readonly layout: Layout) {}

  /** The digest of a snapshot's manifest, if the snapshot is complete. It is then durable too. */
  async digestOf(id: string): Promise<string | undefined> {
    const manifest = await this.layout.manifest(id)
    if (!manifest) return undefined
    await this.layout.sync?.(id)
    return sha256(manifest)
  }

  /** Stores the files in `source`, and returns the manifest's digest once all is durable. */
  async save(id: string, source: string, pins: Pins, previous: string | undefined): Promise<string> {
    try {
      const writer = await this.layout.begin(id, previous)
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
          await writer.add(digest, bytes)
        })
      }
      return await sha256(await writer.commit(manifest))
    } catch (error) {
      // The guest is stopped meanwhile, so a store that is away is not waited for twice. The sweep gets the rest.
      if (!hasCode(error, 'unavailable')) await this.drop(id)
      throw error
    }
  }

  async manifest({ id, digest }: { id: string; digest: string }): Promise<Manifest> {
    const text = await this.layout.manifest(id)
    if (!text) throw unusable(id, 'its manifest is missing')
    if ((await sha256(text)) !== digest) throw unusable(id, 'its manifest does not match its digest')
    return parse(Manifest, parseJson(text, 'a manifest'), `snapshot ${id}`, 'snapshot_unusable')
  }

  /** Writes the snapshot's files into `target`, checking every chunk. */
  async load(id: string, manifest: Manifest, target: string): Promise<void> {
    await using files = new AsyncDisposableStack()
    const places = new Map<string, { file: FileHandle; position: number }[]>()
    for (const [name, { size, chunks }] of Object.entries(manifest.files)) {
      const file = files.use(await open(join(target, name), 'wx', 0o600))
      await file.truncate(size)
      for (const [position, digest] of chunks) places.getOrInsert(digest, []).push({ file, position })
    }
    await this.layout.read(id, manifest, [...places.keys()], async (digest, stored) => {
      if (typeof stored === 'string') throw unusable(id, `chunk ${digest} ${stored}`)
      const bytes = await Bun.zstdDecompress(stored).catch((error) => {
        throw unusable(id, `chunk ${digest} is unreadable (${messageOf(error)})`)
      })
      if ((await sha256(bytes)) !== digest) throw unusable(id, `chunk ${digest} does not match its digest`)
      for (const { file, position } of places.get(digest) ?? []) await writeAt(file, bytes, position)
    })
  }

  /** IDs in order, complete or not. */
  list(page: Page = {}): Promise<string[]> {
    return this.layout.list(page)
  }

  drop(id: string): Promise<void> {
    return this.layout.drop(id)
  }
}
