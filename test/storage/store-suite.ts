import { expect, test } from 'bun:test'
import { mkdirSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { KiB, MiB } from '../../src/common/limits.ts'
import { SandboxId } from '../../src/identity/execution.ts'
import type { Store } from '../../src/storage/store.ts'
import { seededBytes } from '../support/seeded.ts'
import { type Files, flipped, hashed, idOf, pins, Scratch, savesOf } from './subject.ts'

/** An empty store, and a way round it to what it keeps. */
interface Backend {
  store: Store
  /** The manifest of a snapshot that shares nothing, and whatever holds its chunks. */
  partsOf(id: string): Promise<{ manifest: string; data: string[] }>
  /** Changes a part in place, or with `undefined` removes it. */
  damage(part: string, change: (bytes: Buffer) => Buffer | undefined): Promise<unknown>
  /** What all snapshots take together. */
  usage(): Promise<{ objects: number; bytes: number }>
}

/** From few seeds, so that chunks recur within a file, between files and between snapshots. */
const content = fc
  .array(fc.tuple(fc.nat(2), fc.constantFrom(1, 300 * KiB, 2 * MiB)), { maxLength: 3 })
  .map((parts) => Buffer.concat(parts.map(([seed, size]) => (seed ? seededBytes(seed, size) : Buffer.alloc(size)))))
const files = fc.dictionary(fc.constantFrom('pages.img', 'checkpoint.img'), content, { noNullPrototype: true })

/** What holds of every store. */
export function storeSuite(open: (scratch: Scratch) => Backend): void {
  function newStore() {
    const scratch = new Scratch()
    const backend = open(scratch)
    const dispose = () => scratch[Symbol.dispose]()
    return {
      ...backend,
      ...backend.store,
      ...savesOf(backend.store.snapshots, scratch),
      scratch,
      [Symbol.dispose]: dispose,
    }
  }

  test('whatever is saved on top of what, and whatever is dropped, every kept snapshot loads exactly', async () => {
    const step = fc.record({ files, previous: fc.nat(3), drop: fc.option(fc.nat(3), { freq: 2 }) })
    const property = fc.asyncProperty(fc.array(step, { minLength: 2, maxLength: 4 }), async (steps) => {
      using subject = newStore()
      const kept = new Map<string, { digest: string; files: Files }>()
      for (const [number, { files, previous, drop }] of steps.entries()) {
        const { id, digest } = await subject.save(idOf(number), files, idOf(previous))
        kept.set(id, { digest, files })
        if (drop !== null && kept.delete(idOf(drop))) await subject.snapshots.drop(idOf(drop))
      }
      expect(await subject.snapshots.list()).toEqual([...kept.keys()])
      for (const [id, { digest, files }] of kept) {
        expect(await subject.snapshots.digestOf(id)).toBe(digest)
        expect(await subject.load({ id, digest })).toEqual(hashed(files))
        await subject.snapshots.drop(id)
      }
      expect(await subject.usage()).toEqual({ objects: 0, bytes: 0 })
    })
    await fc.assert(property, { seed: 1, numRuns: 20 })
  })

  test('a snapshot with any part flipped, cut short or removed is refused, or else still loads exactly', async () => {
    const damages = [flipped, (bytes: Buffer, at: number) => bytes.subarray(0, at % bytes.length), () => undefined]
    const original = { pages: Buffer.concat([seededBytes(1, 2 * MiB), Buffer.alloc(MiB)]) }
    const property = fc.asyncProperty(fc.constantFrom(...damages), fc.nat(), fc.nat(), async (damage, which, at) => {
      using subject = newStore()
      const snapshot = await subject.save(idOf(1), original)
      const { manifest, data } = await subject.partsOf(snapshot.id)
      await subject.damage(data[which % (data.length + 1)] ?? manifest, (bytes) => damage(bytes, at))
      // A few of a zstd frame's bits change nothing that it holds.
      const outcome = await subject.load(snapshot).catch((error) => error.code)
      expect(['snapshot_unusable', hashed(original)]).toContainEqual(outcome)
    })
    await fc.assert(property, { seed: 2, numRuns: 30 })
  })

  test('a chunk is shared with the previous snapshot alone, and not once it has rotted', async () => {
    using subject = newStore()
    const files = { pages: seededBytes(1, 200 * KiB) }
    const copies = async () => Math.round((await subject.usage()).bytes / files.pages.length)
    const first = await subject.save(idOf(1), files)
    await subject.save(idOf(2), files)
    expect(await copies()).toBe(2)
    const second = await subject.save(idOf(3), files, first.id)
    expect(await copies()).toBe(2)

    for (const part of (await subject.partsOf(first.id)).data)
      await subject.damage(part, (bytes) => flipped(bytes, 5000))
    await expect(subject.load(second)).rejects.toMatchObject({ code: 'snapshot_unusable' })
    expect(await subject.load(await subject.save(idOf(4), files, second.id))).toEqual(hashed(files))
  })

  test('a sandbox that rewrites its memory piece by piece does not keep the old pieces for ever', async () => {
    using subject = newStore()
    const pieces = Array.from({ length: 16 }, (_, index) => [`piece${index}`, seededBytes(index, 64 * KiB)] as const)
    const files = Object.fromEntries(pieces)
    // Each round leaves one more piece alone from then on, so something of every snapshot stays in use.
    for (let round = 0; round < pieces.length; round++) {
      for (const [name] of pieces.slice(round)) files[name] = seededBytes(name + round, 64 * KiB)
      await subject.save(idOf(round + 1), files, idOf(round))
      await subject.snapshots.drop(idOf(round))
      expect((await subject.usage()).bytes).toBeLessThan(3 * MiB)
    }
  })

  test('a save that fails leaves nothing in the store', async () => {
    using subject = newStore()
    const source = subject.scratch.folder({ pages: seededBytes(1, 10 * MiB) })
    mkdirSync(join(source, 'unreadable'))
    await expect(subject.snapshots.save(idOf(1), source, pins, undefined)).rejects.toThrow('EISDIR')
    expect(await subject.snapshots.list()).toEqual([])
    expect(await subject.usage()).toEqual({ objects: 0, bytes: 0 })
  })

  test('snapshots are listed a page at a time', async () => {
    using subject = newStore()
    const ids = ['a', 'a0', 'ab', 'b', 'c']
    for (const id of ids) await subject.save(id, { pages: Buffer.from(id) })
    const pages = await Promise.all(['', 'a0', 'b', 'c'].map((after) => subject.snapshots.list({ after, limit: 2 })))
    expect(pages).toEqual([['a', 'a0'], ['ab', 'b'], ['c'], []])
  })

  test('marks of generations, in any order and at once, leave the highest', async () => {
    using subject = newStore()
    const { generations } = subject
    const [one, other] = [SandboxId.parse(idOf(1)), SandboxId.parse(idOf(2))]
    expect(await generations.highest(one)).toBe(0)
    await Promise.all([3, 9, 10, 1, 10, 8].map((generation) => generations.mark(one, generation)))
    await generations.mark(one, 2)
    await generations.mark(other, 4)
    expect([await generations.highest(one), await generations.highest(other)]).toEqual([10, 4])
    expect(await Promise.all(['', one, other].map((after) => generations.list(after)))).toEqual([
      [one, other],
      [other],
      [],
    ])

    await generations.drop([one])
    expect([await generations.highest(one), await generations.highest(other)]).toEqual([0, 4])
  })

  test('of clusters that claim a store at once one gets it, and each store has one ID of its own', async () => {
    using subject = newStore()
    using another = newStore()
    const clusters = ['red', 'green', 'blue']
    const outcomes = await Promise.allSettled(clusters.map((cluster) => subject.claim(cluster)))
    const [winner = '', ...others] = clusters.filter((_, index) => outcomes[index]?.status === 'fulfilled')
    expect(others).toEqual([])
    const id = await subject.claim(winner)
    expect(outcomes).toContainEqual({ status: 'fulfilled', value: id })
    await expect(subject.claim('grey')).rejects.toThrow(`belongs to cluster ${winner}, and this is grey`)
    expect(await another.claim(winner)).not.toBe(id)
  })
}
