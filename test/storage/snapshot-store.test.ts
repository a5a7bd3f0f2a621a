import { afterAll, expect, test } from 'bun:test'
import * as fs from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import fc from 'fast-check'
import { KiB, MiB } from '../../src/common/limits.ts'
import { FolderLayout } from '../../src/storage/folder-layout.ts'
import { SnapshotStore } from '../../src/storage/snapshot-store.ts'
import { seededBytes } from '../support/seeded.ts'

type Files = Record<string, Buffer>

const top = fs.mkdtempSync(join(tmpdir(), 'berth-store-'))
afterAll(() => fs.rmSync(top, { recursive: true }))

const digest = 'a'.repeat(64)
const pins = { image: digest, agent: digest, runtime: { name: 'gvisor', build: digest }, cpuFeatures: [] }
const idOf = (number: number) => String(number).padStart(20, 's')

function newStore() {
  const folder = fs.mkdtempSync(join(top, 'case-'))
  const root = fs.mkdtempSync(join(folder, 'store-'))
  const store = new SnapshotStore(new FolderLayout(root))
  return {
    store,
    async save(id: string, files: Files, previous?: string) {
      const source = fs.mkdtempSync(join(folder, 'source-'))
      for (const [name, bytes] of Object.entries(files)) fs.writeFileSync(join(source, name), bytes)
      return { id, digest: await store.save(id, source, pins, previous) }
    },
    async load(snapshot: { id: string; digest: string }): Promise<Files> {
      const target = fs.mkdtempSync(join(folder, 'target-'))
      await store.load(snapshot.id, await store.manifest(snapshot), target)
      return Object.fromEntries(fs.readdirSync(target).map((name) => [name, fs.readFileSync(join(target, name))]))
    },
    pathsOf: (id: string) =>
      fs
        .readdirSync(join(root, id))
        .sort()
        .map((name) => join(root, id, name)),
    [Symbol.dispose]: () => fs.rmSync(folder, { recursive: true }),
  }
}

const hashed = (files: Files) =>
  Object.fromEntries(Object.entries(files).map(([name, bytes]) => [name, Bun.hash(bytes)]))

/** From few seeds, so that chunks recur within a file, between files and between snapshots. */
const content = fc
  .array(fc.tuple(fc.nat(2), fc.constantFrom(1, 300 * KiB, 2 * MiB)), { maxLength: 3 })
  .map((parts) => Buffer.concat(parts.map(([seed, size]) => (seed ? seededBytes(seed, size) : Buffer.alloc(size)))))
const files = fc.dictionary(fc.constantFrom('pages.img', 'checkpoint.img'), content, { noNullPrototype: true })

test('whatever is saved on top of what, and whatever is dropped, every kept snapshot loads exactly', async () => {
  const step = fc.record({ files, previous: fc.nat(3), drop: fc.option(fc.nat(3), { freq: 2 }) })
  const property = fc.asyncProperty(fc.array(step, { minLength: 2, maxLength: 4 }), async (steps) => {
    using subject = newStore()
    const kept = new Map<string, { digest: string; files: Files }>()
    for (const [number, { files, previous, drop }] of steps.entries()) {
      const { id, digest } = await subject.save(idOf(number), files, idOf(previous))
      kept.set(id, { digest, files })
      if (drop !== null && kept.delete(idOf(drop))) await subject.store.drop(idOf(drop))
    }
    expect(await subject.store.list()).toEqual([...kept.keys()])
    for (const [id, { digest, files }] of kept) {
      expect(await subject.store.digestOf(id)).toBe(digest)
      expect(hashed(await subject.load({ id, digest }))).toEqual(hashed(files))
    }
  })
  await fc.assert(property, { seed: 1, numRuns: 20 })
})

function flipBit(path: string, position: number): void {
  const bytes = fs.readFileSync(path)
  const at = position % bytes.length
  bytes.writeUInt8(bytes.readUInt8(at) ^ 1, at)
  fs.writeFileSync(path, bytes)
}

test('a snapshot with any file flipped, cut short or removed is refused, or else still loads exactly', async () => {
  const damages = [
    flipBit,
    (path: string, at: number) => fs.truncateSync(path, at % fs.statSync(path).size),
    (path: string) => fs.rmSync(path),
  ]
  const original = { pages: Buffer.concat([seededBytes(1, 2 * MiB), Buffer.alloc(MiB)]) }
  const property = fc.asyncProperty(fc.constantFrom(...damages), fc.nat(), fc.nat(), async (damage, which, at) => {
    using subject = newStore()
    const snapshot = await subject.save(idOf(1), original)
    const paths = subject.pathsOf(snapshot.id)
    damage(paths[which % paths.length] as string, at)
    // A few of a zstd frame's bits change nothing that it holds.
    const outcome = await subject.load(snapshot).then(hashed, (error) => error.code)
    expect(['snapshot_unusable', hashed(original)]).toContainEqual(outcome)
  })
  await fc.assert(property, { seed: 2, numRuns: 30 })
})

test('a chunk is shared with the previous snapshot alone, and not once it has rotted', async () => {
  using subject = newStore()
  const files = { pages: seededBytes(1, 100 * KiB) }
  const chunkOf = ({ id }: { id: string }) => subject.pathsOf(id)[0] as string
  const first = await subject.save(idOf(1), files)
  const unrelated = await subject.save(idOf(2), files)
  const second = await subject.save(idOf(3), files, first.id)
  expect(fs.statSync(chunkOf(second)).ino).toBe(fs.statSync(chunkOf(first)).ino)
  expect(fs.statSync(chunkOf(unrelated)).nlink).toBe(1)

  flipBit(chunkOf(second), 5000)
  expect(hashed(await subject.load(await subject.save(idOf(4), files, second.id)))).toEqual(hashed(files))
})

test('a save that fails leaves nothing in the store', async () => {
  using subject = newStore()
  const source = fs.mkdtempSync(join(top, 'source-'))
  fs.mkdirSync(join(source, 'unreadable'))
  await expect(subject.store.save(idOf(1), source, pins, undefined)).rejects.toThrow('EISDIR')
  expect(await subject.store.list()).toEqual([])
})
