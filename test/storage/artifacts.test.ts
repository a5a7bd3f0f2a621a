import { afterAll, expect, test } from 'bun:test'
import { cpSync, readdirSync, utimesSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { KiB, MiB } from '../../src/common/limits.ts'
import { Artifacts } from '../../src/storage/artifacts.ts'
import { FetchedArtifacts } from '../../src/storage/fetched-artifacts.ts'
import { compress } from '../../src/storage/layout.ts'
import { LocalCache } from '../../src/storage/local-cache.ts'
import { PublishedArtifacts } from '../../src/storage/published-artifacts.ts'
import { seededBytes } from '../support/seeded.ts'
import { MemoryBlobs } from './memory-blobs.ts'
import { type Files, filesIn, hashed, Scratch } from './subject.ts'

const scratch = new Scratch()
afterAll(() => scratch[Symbol.dispose]())

const built = new Artifacts(scratch.folder())
const build = (files: Files) =>
  built.create(async (folder) => cpSync(scratch.folder(files), folder, { recursive: true }))
const namesIn = ({ folder }: LocalCache) => readdirSync(folder).sort()
const pinning = (build: string) => ({ image: build, agent: build, runtime: { name: 'gvisor', build }, cpuFeatures: [] })

function newBucket() {
  const requests: string[] = []
  const blobs = new MemoryBlobs(new Map(), (request) => requests.push(request))
  const published = new PublishedArtifacts(blobs)
  return {
    blobs,
    published,
    /** Since it was last asked. */
    fetches: () => requests.splice(0).filter((request) => /^get artifacts.*\/0\.0$/.test(request)).length,
    async publish(files: Files) {
      const digest = await build(files)
      await published.publish(digest, built)
      return digest
    },
    worker: (cache: LocalCache) => new FetchedArtifacts(new Artifacts(scratch.folder()), published, cache),
  }
}

test('past its bound a cache drops the least recently used, and remembers the order across a restart', async () => {
  const cache = new LocalCache(scratch.folder(), 3 * KiB)
  for (const name of ['a', 'b', 'c']) await cache.write(name, Buffer.alloc(KiB))
  await cache.read('a')
  await cache.write('d', Buffer.alloc(KiB))
  await cache.write('too large', Buffer.alloc(4 * KiB))
  expect(namesIn(cache)).toEqual(['a', 'c', 'd'])

  utimesSync(join(cache.folder, 'd'), 1, 1)
  writeFileSync(join(cache.folder, 'partial-left-by-a-crash'), '')
  await new LocalCache(cache.folder, 3 * KiB).write('e', Buffer.alloc(KiB))
  expect(namesIn(cache)).toEqual(['a', 'c', 'e'])
})

test('launches that need one artifact fetch it once, and it stays past the bound until their last guest goes', async () => {
  const bucket = newBucket()
  const files = { large: seededBytes(1, 9 * MiB), vacant: Buffer.alloc(0), 'libstdc++.so.6': seededBytes(2, 10) }
  const digest = await bucket.publish(files)
  const cache = new LocalCache(scratch.folder(), KiB)
  const worker = bucket.worker(cache)
  await Promise.all(['one', 'two'].map((guest) => worker.obtain(guest, pinning(digest))))
  expect(bucket.fetches()).toBe(1)
  await worker.release('one')
  await cache.write('pack', Buffer.alloc(KiB))

  const restarted = bucket.worker(new LocalCache(cache.folder, KiB))
  await restarted.adopt(new Map([['two', pinning(digest)]]))
  expect(hashed(filesIn(restarted.local.folder(digest, 'image')))).toEqual(hashed(files))
  await restarted.release('two')
  expect(namesIn(cache)).toEqual([])
})

test('a damaged copy of an artifact is fetched again', async () => {
  const bucket = newBucket()
  const files = { program: seededBytes(3, KiB) }
  const digest = await bucket.publish(files)
  const worker = bucket.worker(new LocalCache(scratch.folder(), MiB))
  for (const guest of ['one', 'two']) await worker.obtain(guest, pinning(digest))
  expect(bucket.fetches()).toBe(1)

  const folder = worker.local.folder(digest, 'image')
  for (const name of ['program', 'stray']) writeFileSync(join(folder, name), 'damaged')
  await worker.obtain('three', pinning(digest))
  expect(hashed(filesIn(folder))).toEqual(hashed(files))
})

test('an artifact that is damaged or missing in the bucket is refused by name, and nothing of it is kept', async () => {
  const bucket = newBucket()
  const digest = await bucket.publish({ program: seededBytes(4, KiB) })
  const cache = new LocalCache(scratch.folder(), MiB)
  const obtain = () => bucket.worker(cache).obtain('one', pinning(digest))
  for (const part of [await compress(seededBytes(5, KiB)), Buffer.from('not zstd')]) {
    await bucket.blobs.put(`artifacts/${digest}/0.0`, part)
    await expect(obtain()).rejects.toThrow(`the image ${digest} is damaged in memory`)
  }
  bucket.blobs.contents.clear()
  await expect(obtain()).rejects.toThrow(`the image ${digest} is missing from memory`)
  expect(namesIn(cache)).toEqual([])
})

test('a damaged artifact is not published', async () => {
  const { published, blobs } = newBucket()
  const digest = await build({ program: seededBytes(6, KiB) })
  writeFileSync(join(built.folder(digest, 'image'), 'program'), 'damaged')
  await expect(published.publish(digest, built)).rejects.toThrow(`the artifact ${digest} is damaged`)
  expect(blobs.contents.size).toBe(0)
})

test('workers that build one recipe at once agree on one build, which is replaced only if it is removed', async () => {
  const { published, publish, blobs } = newBucket()
  const agree = (seed: number) => published.agreeOn('base', () => publish({ image: seededBytes(seed, KiB) }))
  const [first, ...others] = await Promise.all([7, 8, 9].map(agree))
  expect(others).toEqual([first as string, first as string])
  expect(await published.agreeOn('base', () => Promise.reject(new Error('it was built again')))).toBe(first as string)

  await blobs.remove(`artifacts/${first}/index.json`)
  const second = await agree(10)
  expect(second).not.toBe(first)
  expect(await agree(11)).toBe(second)
})
