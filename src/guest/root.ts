import { constants, mkdirSync, openSync } from 'node:fs'
import { O_CLOEXEC } from '../linux/libc.ts'
import { bindMount, mount, pivotRoot } from '../linux/privileges.ts'
import { guestPaths } from '../wire/guest-layout.ts'
import type { Stream } from '../wire/stream.ts'
import { importLayer } from './disk-layer.ts'
import { STAGING } from './files/upload.ts'

/**
 * Lays the private disk over the read-only image and moves into the result. Returns a path to the writable layer
 * alone. The agent does this itself because a runtime's own overlay has no size limit and cannot be exported.
 */
export async function mountRoot(savedLayer: Stream, options: string[]): Promise<string> {
  const { disk, root, agent } = guestPaths
  const [upper, work] = [`${disk}/upper`, `${disk}/work`]
  for (const directory of [upper, work]) mkdirSync(directory, 0o755)
  await importLayer(upper, savedLayer)
  mount('overlay', root, [`lowerdir=/,upperdir=${upper},workdir=${work}`, ...options].join())
  for (const directory of ['/proc', '/sys', '/dev', agent]) bindMount(directory, root + directory)
  const hiddenDisk = openSync(disk, constants.O_RDONLY | O_CLOEXEC)
  pivotRoot(root)
  mkdirSync(STAGING, { mode: 0o700, recursive: true })
  return `/proc/self/fd/${hiddenDisk}/upper`
}
