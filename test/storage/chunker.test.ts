import { afterAll, expect, test } from 'bun:test'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { open } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import fc from 'fast-check'
import { KiB, MiB } from '../../src/common/limits.ts'
import { chunksOf, MAX_CHUNK } from '../../src/storage/chunker.ts'
import { seededBytes } from '../support/seeded.ts'

const PAGE = 4 * KiB
const folder = mkdtempSync(join(tmpdir(), 'berth-chunks-'))
afterAll(() => rmSync(folder, { recursive: true }))

async function chunk(bytes: Buffer): Promise<Buffer[]> {
  writeFileSync(join(folder, 'file'), bytes)
  await using file = await open(join(folder, 'file'))
  return (await Array.fromAsync(chunksOf(file, bytes.length))).map((chunk) => chunk.bytes)
}

test('chunks add up to the file, and all but the last are whole pages within the bounds', async () => {
  const edges = [0, 1, 256 * KiB, MAX_CHUNK, 8 * MiB, 16 * MiB].flatMap((size) => [size, size + 1])
  const size = fc.oneof(fc.constantFrom(...edges), fc.nat(18 * MiB))
  const property = fc.asyncProperty(fc.nat(), size, fc.boolean(), async (seed, size, isZeros) => {
    const bytes = isZeros ? Buffer.alloc(size) : seededBytes(seed, size)
    const chunks = await chunk(bytes)
    expect(Buffer.concat(chunks).equals(bytes)).toBe(true)
    for (const [index, { length }] of chunks.entries()) {
      const isLast = index === chunks.length - 1
      expect(length).toBeWithin(isLast ? 1 : 256 * KiB, MAX_CHUNK + 1)
      if (!isLast) expect(length % PAGE).toBe(0)
    }
  })
  await fc.assert(property, { seed: 1, numRuns: 40 })
})

test('pages added to or dropped from an image change only the chunks around them', async () => {
  const property = fc.asyncProperty(
    fc.nat(),
    fc.nat(2000),
    fc.nat(20),
    fc.nat(20),
    async (seed, at, added, dropped) => {
      const image = seededBytes(seed, 24 * MiB)
      const parts = [
        image.subarray(0, at * PAGE),
        seededBytes(seed + 1, added * PAGE),
        image.subarray((at + dropped) * PAGE),
      ]
      const known = new Set((await chunk(image)).map((bytes) => Bun.hash(bytes)))
      const fresh = (await chunk(Buffer.concat(parts))).filter((bytes) => !known.has(Bun.hash(bytes)))
      expect(Buffer.concat(fresh).length).toBeLessThanOrEqual(3 * MAX_CHUNK)
    },
  )
  await fc.assert(property, { seed: 2, numRuns: 15 })
})

test("a sparse file's chunks hold all of its data, and hardly any of its holes", async () => {
  const SIZE = 2 ** 40
  const piece = fc.tuple(fc.oneof(fc.nat(4 * MiB), fc.bigInt(0n, BigInt(SIZE)).map(Number)), fc.nat(600 * KiB))
  const property = fc.asyncProperty(fc.array(piece, { maxLength: 5 }), async (pieces) => {
    await using file = await open(join(folder, 'sparse'), 'w+')
    await file.truncate(SIZE + MiB)
    for (const [at, length] of pieces) await file.write(Buffer.alloc(length, 1), 0, length, at)
    const chunks = await Array.fromAsync(chunksOf(file, SIZE + MiB))
    for (const [at, length] of pieces) {
      const found = chunks.map(({ offset, bytes }) =>
        bytes.subarray(Math.max(at - offset, 0), Math.max(at + length - offset, 0)),
      )
      expect(Buffer.concat(found).equals(Buffer.alloc(length, 1))).toBe(true)
    }
    expect(chunks.reduce((sum, { bytes }) => sum + bytes.length, 0)).toBeLessThanOrEqual(pieces.length * 1.25 * MiB)
  })
  await fc.assert(property, { seed: 3, numRuns: 30 })
})
