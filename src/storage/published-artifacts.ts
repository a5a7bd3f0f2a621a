import { open, readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { z } from 'zod'
import { BerthError } from '../common/errors.ts'
import { inParallel } from '../common/in-parallel.ts'
import { MiB } from '../common/limits.ts'
import { parse, parseJson } from '../common/parse.ts'
import { Digest } from '../wire/cluster-calls.ts'
import { type Artifacts, digestOfFolder } from './artifacts.ts'
import { type Blobs, removeFolder } from './blobs.ts'
import { writeAt } from './durable-files.ts'
import { compress, WIDTH } from './layout.ts'

const ARTIFACT_FORMAT = 1
const PART_BYTES = 8 * MiB

const Index = z.object({
  format: z.literal(ARTIFACT_FORMAT, 'it was written by a newer Berth'),
  files: z.array(z.object({ name: z.string().regex(/^\w[\w.+-]*$/), size: z.int().nonnegative() })),
})

const indexOf = (digest: string) => `artifacts/${digest}/index.json`
const partOf = (digest: string, file: number, offset: number) => `artifacts/${digest}/${file}.${offset / PART_BYTES}`
const recipeOf = (recipe: string) => `recipes/${recipe}`

function* offsetsIn(size: number): Generator<number> {
  for (let offset = 0; offset < size; offset += PART_BYTES) yield offset
}

/** Artifacts in a bucket, in compressed parts. The index is written last. Two who publish at once write the same. */
export class PublishedArtifacts {
  constructor(private readonly blobs: Blobs) {}

  async has(digest: string): Promise<boolean> {
    return Boolean(await this.blobs.get(indexOf(digest)))
  }

  async publish(digest: string, source: Artifacts): Promise<void> {
    if (await this.has(digest)) return
    const folder = source.folder(digest, 'artifact')
    if ((await digestOfFolder(folder)) !== digest)
      throw new BerthError(
        'wrong_state',
        `the artifact ${digest} is damaged; delete it from the data and cache folders`,
      )
    const index: z.infer<typeof Index> = { format: ARTIFACT_FORMAT, files: [] }
    for (const [number, name] of (await readdir(folder)).sort().entries()) {
      const file = Bun.file(join(folder, name))
      index.files.push({ name, size: file.size })
      await inParallel(offsetsIn(file.size), WIDTH, async (offset) => {
        const bytes = Buffer.from(await file.slice(offset, offset + PART_BYTES).arrayBuffer())
        await this.blobs.put(partOf(digest, number, offset), await compress(bytes))
      })
    }
    await this.blobs.put(indexOf(digest), Buffer.from(JSON.stringify(index)))
  }

  /** Nothing appears in `target` unless it matches the digest. */
  async fetch(digest: string, what: string, target: Artifacts): Promise<void> {
    const artifact = `the ${what} ${digest}`
    const damaged = () =>
      new BerthError(
        'snapshot_unusable',
        `${artifact} is damaged in ${this.blobs.name}; delete ${indexOf(digest)} there, and start a worker that has it`,
      )
    const text = await this.blobs.get(indexOf(digest))
    if (!text) throw new BerthError('snapshot_unusable', `${artifact} is missing from ${this.blobs.name}`)
    const { files } = parse(
      Index,
      parseJson(text, indexOf(digest), 'snapshot_unusable'),
      indexOf(digest),
      'snapshot_unusable',
    )
    await target.put(async (folder) => {
      for (const [number, { name, size }] of files.entries()) {
        await using file = await open(join(folder, name), 'wx')
        await inParallel(offsetsIn(size), WIDTH, async (offset) => {
          const part = await this.blobs.get(partOf(digest, number, offset))
          const bytes = part && (await Bun.zstdDecompress(part).catch(() => undefined))
          if (!bytes) throw damaged()
          await writeAt(file, bytes, offset)
        })
      }
      if ((await digestOfFolder(folder)) !== digest) throw damaged()
      return digest
    })
  }

  remove(digest: string): Promise<void> {
    return removeFolder(this.blobs, `artifacts/${digest}`)
  }

  /** The one artifact that stands for a recipe whose builds differ. If there is none yet, `offer` publishes one. */
  async agreeOn(recipe: string, offer: () => Promise<string>): Promise<string> {
    const standing = await this.blobs.get(recipeOf(recipe))
    const digest = Digest.safeParse(standing?.toString()).data
    if (digest && (await this.has(digest))) return digest
    const ours = Buffer.from(await offer())
    if (standing) await this.blobs.put(recipeOf(recipe), ours)
    return parse(Digest, (await this.blobs.putIfAbsent(recipeOf(recipe), ours)).toString(), recipeOf(recipe))
  }
}
