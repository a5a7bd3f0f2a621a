import { writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { BuiltImage } from '../wire/cluster-calls.ts'
import { type Artifacts, digestOfFolder } from './artifacts.ts'
import type { Blobs } from './blobs.ts'
import { NOTHING } from './blobs.ts'

const FOLDER = 'images'
const markOf = ({ hold, digest }: BuiltImage) => `${FOLDER}/${hold}.${digest}`

/** Where a store keeps the artifacts that its workers make. */
export interface Shelf {
  local: Artifacts
  /** Makes one that is in `local` available to every worker. */
  share?(digest: string): Promise<void>
  remove(digest: string): Promise<void>
}

/** The artifacts that template builds made. Only these have a mark, and only these are ever removed. */
export class BuiltImages {
  constructor(
    private readonly blobs: Blobs,
    private readonly shelf: Shelf,
  ) {}

  async add(hold: string, fill: (folder: string) => Promise<void>): Promise<string> {
    const digest = await this.shelf.local.put(async (folder) => {
      await fill(folder)
      // A guest chooses the image's bytes. With this it cannot choose another's digest, and have that removed.
      await writeFile(join(folder, 'hold'), hold)
      const digest = await digestOfFolder(folder)
      await this.blobs.put(markOf({ hold, digest }), NOTHING)
      return digest
    })
    await this.shelf.share?.(digest)
    return digest
  }

  async list(): Promise<BuiltImage[]> {
    const marks = (await this.blobs.list(FOLDER)).map((name) => name.split('.'))
    return marks.flatMap(([hold, digest]) => BuiltImage.safeParse({ hold, digest }).data ?? [])
  }

  async drop(image: BuiltImage): Promise<void> {
    await this.shelf.remove(image.digest)
    await this.blobs.remove(markOf(image))
  }
}
