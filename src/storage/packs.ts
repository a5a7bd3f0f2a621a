import { randomUUID } from 'node:crypto'
import { hasCode } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { MiB } from '../common/limits.ts'
import type { VersionedBlobs } from './blobs.ts'
import type { UseChunk } from './layout.ts'
import type { LocalCache } from './local-cache.ts'
import type { Pack } from './manifest.ts'

/** Large enough that a request's latency and price are small beside its transfer. */
export const PACK_BYTES = 8 * MiB
const CHUNKS_AT_ONCE = 2

const keyOf = (name: string) => `packs/${name}`
const cachedAs = (name: string) => name.replace('/', '.')

/** Packs in a bucket, with copies of the recently used on this machine. A name is never used twice. */
export class Packs {
  constructor(
    private readonly bucket: VersionedBlobs,
    private readonly cache: LocalCache,
  ) {}

  async write(owner: string, contents: [digest: string, stored: Buffer][]): Promise<Pack> {
    const name = `${owner}/${randomUUID()}`
    const bytes = Buffer.concat(contents.map(([, stored]) => stored))
    const chunks: Pack['chunks'] = []
    let size = 0
    for (const [digest, { length }] of contents) {
      chunks.push([digest, size, length])
      size += length
    }
    const version = await this.bucket.put(keyOf(name), bytes)
    await this.cache.write(cachedAs(name), bytes)
    return { name, version, size, chunks }
  }

  async read({ name, chunks }: Pack, use: UseChunk): Promise<void> {
    const unpack = (bytes: Buffer | undefined) =>
      inParallel(chunks, CHUNKS_AT_ONCE, ([digest, offset, length]) =>
        use(digest, bytes?.subarray(offset, offset + length) ?? `is missing, with its pack ${name}`),
      )
    try {
      const cached = await this.cache.read(cachedAs(name))
      if (cached) return await unpack(cached)
    } catch (error) {
      if (!hasCode(error, 'snapshot_unusable')) throw error
    }
    const fetched = await this.bucket.get(keyOf(name))
    await unpack(fetched)
    if (fetched) await this.cache.write(cachedAs(name), fetched)
  }

  /** Whether the bucket has it as it was written. A bucket guards against rot itself, so it is not read back. */
  async isIntact({ name, version }: Pack): Promise<boolean> {
    return (await this.bucket.version(keyOf(name))) === version
  }

  async writtenBy(owner: string): Promise<string[]> {
    return (await this.bucket.list(keyOf(owner))).map((name) => `${owner}/${name}`)
  }

  async remove(name: string): Promise<void> {
    await this.bucket.remove(keyOf(name))
    await this.cache.remove(cachedAs(name))
  }
}
