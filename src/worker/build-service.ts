import { open } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../common/errors.ts'
import { IMAGE_FILE } from '../images/image.ts'
import { removeFolder } from '../storage/blobs.ts'
import type { Store } from '../storage/store.ts'
import type { WorkerService } from '../wire/cluster-calls.ts'
import { Kind, readToEnd, type Stream } from '../wire/stream.ts'
import type { SandboxManager } from './manager.ts'

export type BuildStore = Pick<Store, 'images' | 'blobs'>

/** The host never looks inside an image. Only a guest's kernel does. */
async function receiveImage(stream: Stream, path: string, maxBytes: number): Promise<void> {
  try {
    await using file = await open(path, 'wx', 0o600)
    let total = 0
    await readToEnd(stream, async ({ kind, payload }) => {
      total += payload.length
      if (total > maxBytes) throw new BerthError('too_large', "the image is larger than the build's disk")
      if (kind === Kind.bytes) await file.writeFile(payload)
    })
  } finally {
    stream.abort(new Error('the export has finished'))
  }
}

/** What template builds ask of a worker: the control plane has no way of its own to the store. */
export function buildService(manager: SandboxManager, { images, blobs }: BuildStore) {
  return {
    captureImage: ({ hold, maxBytes, ...resident }) =>
      images.add(hold, (folder) =>
        receiveImage(manager.require(resident).exportImage(), join(folder, IMAGE_FILE), maxBytes),
      ),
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
