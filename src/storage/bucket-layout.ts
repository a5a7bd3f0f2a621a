import { z } from 'zod'
import { BerthError } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { SnapshotId } from '../wire/cluster-calls.ts'
import { NOTHING, type Page, type VersionedBlobs } from './blobs.ts'
import { compress, type Layout, type SnapshotWriter, type UseChunk, WIDTH } from './layout.ts'
import type { LocalCache } from './local-cache.ts'
import { Manifest, type Pack, PackName } from './manifest.ts'
import { PACK_BYTES, Packs } from './packs.ts'

const SMALL_REQUESTS = 32

/** A snapshot's first blob and its last to go, which the sweep lists. It names the packs that it may have a hold on. */
const entryOf = (id: string) => `snapshots/${id}`
const Entry = z.array(PackName)
const manifestOf = (id: string) => `manifests/${id}`
const holdsOn = (pack: string) => `holds/${pack}`

/** A pack that is mostly dead is left to go, so a sandbox's old packs never hold more waste than use. */
const isWorthSharing = ({ size, chunks }: Pack) => 2 * chunks.reduce((sum, [, , length]) => sum + length, 0) >= size

/**
 * A snapshot's new chunks go into packs of its own, and it takes a hold on each of the previous snapshot's packs that
 * it shares. A pack stays while its writer has a manifest, or any hold is on it. There are no transactions, so:
 * a sharer writes its holds and then checks that the previous snapshot is still complete, and whoever lets go of a
 * pack does so before looking for its other users. Of any two that race, one sees the other.
 */
export class BucketLayout implements Layout {
  readonly #packs: Packs

  constructor(
    private readonly bucket: VersionedBlobs,
    cache: LocalCache,
  ) {
    this.#packs = new Packs(bucket, cache)
  }

  async begin(id: string, previous: string | undefined): Promise<SnapshotWriter> {
    const [earlier, manifest] = await Promise.all([
      this.#read(entryOf(id), Entry),
      previous ? this.#read(manifestOf(previous), Manifest) : undefined,
    ])
    const offered = manifest?.packs?.filter(isWorthSharing) ?? []
    const held = [...new Set([...(earlier ?? []), ...offered.map(({ name }) => name)])]
    const enter = () => this.bucket.put(entryOf(id), Buffer.from(JSON.stringify(held)))
    await enter()
    const shared = previous ? await this.#hold(id, offered, previous) : []
    const sharedDigests = new Set(shared.flatMap(({ chunks }) => chunks.map(([digest]) => digest)))

    const [added, written] = [new Set<string>(), [] as Pack[]]
    const waiting: [string, Buffer][] = []
    const flush = async () => written.push(await this.#packs.write(id, waiting.splice(0)))
    return {
      add: async (digest, bytes) => {
        added.add(digest)
        if (sharedDigests.has(digest)) return
        const stored = await compress(bytes)
        waiting.push([digest, stored])
        if (waiting.reduce((sum, [, { length }]) => sum + length, 0) >= PACK_BYTES) await flush()
      },
      commit: async (manifest) => {
        if (waiting.length > 0) await flush()
        const used = shared
          .map((pack) => ({ ...pack, chunks: pack.chunks.filter(([digest]) => added.has(digest)) }))
          .filter(({ chunks }) => chunks.length > 0)
        const ours = Buffer.from(JSON.stringify({ ...manifest, packs: [...used, ...written] }))
        // An earlier try's manifest may arrive late. The first stands, and so do the holds that it needs.
        const standing = await this.bucket.putIfAbsent(manifestOf(id), ours)
        const unused = standing.equals(ours) ? held.filter((name) => !used.some((pack) => pack.name === name)) : []
        const [entry] = await Promise.all([this.bucket.version(entryOf(id)), this.#letGo(id, unused)])
        if (entry !== undefined) return standing
        await enter()
        throw new BerthError('wrong_state', `snapshot ${id} was dropped while it was being saved`)
      },
    }
  }

  manifest(id: string): Promise<Buffer | undefined> {
    return this.bucket.get(manifestOf(id))
  }

  async read(_: string, { packs = [] }: Manifest, digests: string[], use: UseChunk): Promise<void> {
    const packed = new Set(packs.flatMap(({ chunks }) => chunks.map(([digest]) => digest)))
    for (const digest of digests) if (!packed.has(digest)) await use(digest, 'is in no pack')
    await inParallel(packs, WIDTH, (pack) => this.#packs.read(pack, use))
  }

  async list(page: Page): Promise<string[]> {
    return (await this.bucket.list('snapshots', page)).filter((name) => SnapshotId.safeParse(name).success)
  }

  async drop(id: string): Promise<void> {
    await this.bucket.remove(manifestOf(id))
    const [held = [], own] = await Promise.all([this.#read(entryOf(id), Entry), this.#packs.writtenBy(id)])
    await this.#letGo(id, held)
    await inParallel(own, SMALL_REQUESTS, (pack) => this.#removeUnlessHeld(pack))
    await this.bucket.remove(entryOf(id))
  }

  /** Returns the packs that are now sure to stay. */
  async #hold(id: string, packs: Pack[], previous: string): Promise<Pack[]> {
    const intact: Pack[] = []
    await inParallel(packs, SMALL_REQUESTS, async (pack) => {
      await this.bucket.put(`${holdsOn(pack.name)}/${id}`, NOTHING)
      if (await this.#packs.isIntact(pack)) intact.push(pack)
    })
    return intact.length > 0 && (await this.#isComplete(previous)) ? intact : []
  }

  #letGo(id: string, packs: string[]): Promise<void> {
    return inParallel(packs, SMALL_REQUESTS, async (pack) => {
      await this.bucket.remove(`${holdsOn(pack)}/${id}`)
      if (!(await this.#isComplete(pack.slice(0, pack.indexOf('/'))))) await this.#removeUnlessHeld(pack)
    })
  }

  async #removeUnlessHeld(pack: string): Promise<void> {
    if ((await this.bucket.list(holdsOn(pack), { limit: 1 })).length === 0) await this.#packs.remove(pack)
  }

  async #isComplete(id: string): Promise<boolean> {
    return (await this.bucket.version(manifestOf(id))) !== undefined
  }

  /** What is damaged counts as absent: it must stop neither a new snapshot nor the sweep. */
  async #read<Schema extends z.ZodType>(key: string, schema: Schema): Promise<z.output<Schema> | undefined> {
    const bytes = await this.bucket.get(key)
    try {
      return bytes && schema.parse(JSON.parse(bytes.toString()))
    } catch {
      return undefined
    }
  }
}
