import { inParallel } from '../common/in-parallel.ts'

const REMOVALS_AT_ONCE = 8

export interface Page {
  after?: string
  limit?: number
}

/** Small objects under keys like `a/b/c`. Each is written whole, and every reader sees a finished write at once. */
export interface Blobs {
  /** Names it in messages. */
  readonly name: string
  get(key: string): Promise<Buffer | undefined>
  /** Returns once it is durable. */
  put(key: string, bytes: Buffer): Promise<unknown>
  /** Stores these bytes unless the key is taken, and returns those that it then has. */
  putIfAbsent(key: string, bytes: Buffer): Promise<Buffer>
  remove(key: string): Promise<void>
  /** The names directly under `folder`, in order. */
  list(folder: string, page?: Page): Promise<string[]>
}

/** A blob's version changes whenever its bytes do. */
export interface VersionedBlobs extends Blobs {
  put(key: string, bytes: Buffer): Promise<string>
  /** Undefined if it is absent. */
  version(key: string): Promise<string | undefined>
}

export async function removeFolder(blobs: Blobs, folder: string): Promise<void> {
  await inParallel(await blobs.list(folder), REMOVALS_AT_ONCE, (name) => blobs.remove(`${folder}/${name}`))
}

export const NOTHING = Buffer.alloc(0)

export const pageOf = (names: string[], { after = '', limit }: Page) =>
  names
    .filter((name) => name > after)
    .sort()
    .slice(0, limit)
