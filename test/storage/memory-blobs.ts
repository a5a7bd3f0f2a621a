import { type Page, pageOf, type VersionedBlobs } from '../../src/storage/blobs.ts'

/** A bucket whose requests each take effect when `turn` lets them, and fail if it does. */
export class MemoryBlobs implements VersionedBlobs {
  readonly name = 'memory'

  constructor(
    readonly contents = new Map<string, Buffer>(),
    private readonly turn: (request: string) => unknown = () => {},
  ) {}

  get = (key: string) => this.#do(`get ${key}`, () => this.contents.get(key))
  remove = (key: string) => this.#do(`remove ${key}`, () => void this.contents.delete(key))
  putIfAbsent = (key: string, bytes: Buffer) => this.#do(`put ${key}`, () => this.contents.getOrInsert(key, bytes))

  put(key: string, bytes: Buffer) {
    return this.#do(`put ${key}`, () => this.contents.set(key, bytes) && String(Bun.hash(bytes)))
  }

  version(key: string) {
    return this.#do(`version ${key}`, () => {
      const bytes = this.contents.get(key)
      return bytes && String(Bun.hash(bytes))
    })
  }

  list(folder: string, page: Page = {}) {
    return this.#do(`list ${folder}`, () => {
      const inside = [...this.contents.keys()].filter((key) => key.startsWith(`${folder}/`))
      return pageOf([...new Set(inside.map((key) => key.slice(folder.length + 1).replace(/\/.*/, '')))], page)
    })
  }

  async #do<T>(request: string, effect: () => T): Promise<T> {
    await this.turn(request)
    return effect()
  }
}
