import * as fs from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import type { Blobs } from '../../src/storage/blobs.ts'
import type { SnapshotStore } from '../../src/storage/snapshot-store.ts'

export type Files = Record<string, Buffer>

const digest = 'a'.repeat(64)
export const pins = { image: digest, agent: digest, runtime: { name: 'gvisor', build: digest }, cpuFeatures: [] }
export const idOf = (number: number) => String(number).padStart(20, 's')

export const hashed = (files: Files) =>
  Object.fromEntries(Object.entries(files).map(([name, bytes]) => [name, Bun.hash(bytes)]))

export function flipped(bytes: Buffer, position: number): Buffer {
  const copy = Buffer.from(bytes)
  const at = position % bytes.length
  copy.writeUInt8(copy.readUInt8(at) ^ 1, at)
  return copy
}

/** A temporary folder. */
export class Scratch implements Disposable {
  readonly root = fs.mkdtempSync(join(tmpdir(), 'berth-store-'))

  folder(files: Files = {}): string {
    const folder = fs.mkdtempSync(join(this.root, 'folder-'))
    for (const [name, bytes] of Object.entries(files)) fs.writeFileSync(join(folder, name), bytes)
    return folder
  }

  [Symbol.dispose](): void {
    fs.rmSync(this.root, { recursive: true })
  }
}

export const filesIn = (folder: string): Files =>
  Object.fromEntries(fs.readdirSync(folder).map((name) => [name, fs.readFileSync(join(folder, name))]))

/** Saves and loads files that are held in memory. */
export const savesOf = (store: SnapshotStore, scratch: Scratch) => ({
  save: async (id: string, files: Files, previous?: string) => ({
    id,
    digest: await store.save(id, scratch.folder(files), pins, previous),
  }),
  async load(snapshot: { id: string; digest: string }) {
    const target = scratch.folder()
    await store.load(snapshot.id, await store.manifest(snapshot), target)
    return hashed(filesIn(target))
  },
})

/** Every blob under a folder that is `depth` names deep. */
export async function keysUnder(blobs: Blobs, folder: string, depth: number): Promise<string[]> {
  if (depth === 0) return [folder]
  const names = await blobs.list(folder)
  return (await Promise.all(names.map((name) => keysUnder(blobs, `${folder}/${name}`, depth - 1)))).flat()
}
