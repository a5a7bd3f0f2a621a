import { mkdir } from 'node:fs/promises'
import { join } from 'node:path'
import { run } from '../common/run.ts'
import { guestPaths } from '../wire/guest-layout.ts'

/** The one file in an image's artifact. */
export const IMAGE_FILE = 'image.erofs'

export const MOUNT_POINTS = [...Object.values(guestPaths), '/proc', '/sys', '/dev']

/** gVisor maps files straight from the image, and cannot if their tails are packed in with their inodes. */
export const MAKE_IMAGE = ['mkfs.erofs', '--quiet', '-Enoinline_data']

/** Turns a root file system into an image that a runtime can boot. */
export async function packImage(root: string, folder: string): Promise<void> {
  for (const path of MOUNT_POINTS) await mkdir(join(root, path), { recursive: true })
  await run([...MAKE_IMAGE, join(folder, IMAGE_FILE), root])
}
