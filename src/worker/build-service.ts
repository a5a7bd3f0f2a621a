import { join } from 'node:path'
import { BerthError } from '../common/errors.ts'
import { IMAGE_FILE } from '../images/image.ts'
import { NOTHING, removeFolder } from '../storage/blobs.ts'
import type { Store } from '../storage/store.ts'
import type { SnapshotRef, WorkerService } from '../wire/cluster-calls.ts'
import { Kind, type Stream } from '../wire/stream.ts'
import { receiveExport } from './machine/exported-file.ts'
import type { SandboxManager } from './manager.ts'

export type BuildStore = Pick<Store, 'images' | 'blobs' | 'snapshots'>

const receiveImage = (stream: Stream, path: string, maxBytes: number) =>
  receiveExport(stream, path, {
    maxBytes,
    tooLarge: "the image is larger than the build's disk",
    encode: ({ kind, payload }) => (kind === Kind.bytes ? payload : NOTHING),
  })

/** What template builds ask of a worker: the control plane has no way of its own to the store. */
export function buildService(manager: SandboxManager, { images, blobs, snapshots }: BuildStore) {
  async function chunksOf(snapshot: SnapshotRef | undefined): Promise<Map<string, number>> {
    const files = snapshot ? Object.values((await snapshots.manifest(snapshot)).files) : []
    return new Map(files.flatMap(({ chunks }) => chunks.map(([, digest, length]) => [digest, length])))
  }

  return {
    async captureImage({ hold, maxBytes, ...resident }) {
      let size = 0
      const digest = await images.add(hold, async (folder) => {
        size = await receiveImage(manager.require(resident).exportImage(), join(folder, IMAGE_FILE), maxBytes)
      })
      return { digest, size }
    },
    async measureSnapshot({ snapshot, since }) {
      const [chunks, earlier] = await Promise.all([chunksOf(snapshot), chunksOf(since)])
      return chunks.entries().reduce((sum, [digest, length]) => sum + (earlier.has(digest) ? 0 : length), 0)
    },
    listImages: () => images.list(),
    dropImage: (image) => images.drop(image).then(() => ({})),
    putUploadPart: ({ upload, part, base64 }) =>
      blobs.put(`uploads/${upload}/${part}`, Buffer.from(base64, 'base64')).then(() => ({})),
    async getUploadPart({ upload, part }) {
      const bytes = await blobs.get(`uploads/${upload}/${part}`)
      if (!bytes) throw new BerthError('not_found', `part of an upload is missing from ${blobs.name}; upload it again`)
      return bytes.toString('base64')
    },
    dropUpload: ({ upload }) => removeFolder(blobs, `uploads/${upload}`).then(() => ({})),
  } satisfies Partial<WorkerService>
}
