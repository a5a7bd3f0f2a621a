import { lstatSync, readdirSync, readlinkSync, realpathSync, type Stats, statfsSync, statSync } from 'node:fs'
import { dirname, resolve } from 'node:path'
import { BerthError, hasCode } from '../../common/errors.ts'
import { readAttributes } from '../../linux/file-attributes.ts'
import type { Entry } from '../../wire/guest-messages.ts'
import { ownerNames } from '../users.ts'

/** E2B's clients keep a file's metadata in the extended attributes that start so. */
export const METADATA_PREFIX = 'user.e2b.'

const KERNEL_FILE_SYSTEMS = [0x9fa0, 0x6265_6572]

const typeOf = (stats?: Stats) => (stats?.isFile() ? 'file' : stats?.isDirectory() ? 'directory' : 'other')

/** Undefined if it fails, for whatever reason. */
function attempt<T>(look: () => T): T | undefined {
  try {
    return look()
  } catch {
    return undefined
  }
}

function followLink(path: string | Buffer): { target: string; stats?: Stats } {
  const stats = attempt(() => statSync(path))
  // Bun resolves a path by opening it, which would disturb a FIFO or a device.
  const isPlain = stats?.isFile() || stats?.isDirectory()
  const real = isPlain ? attempt(() => realpathSync(path)) : undefined
  return { target: real ?? resolve(dirname(path.toString()), readlinkSync(path)), stats }
}

/** Whether it lies under /proc or /sys, whatever links lead there. */
export const isKernelFile = (path: string) => KERNEL_FILE_SYSTEMS.includes(statfsSync(path).type)

export function describe(path: string | Buffer, names = ownerNames()): Entry {
  const stats = lstatSync(path)
  const link = stats.isSymbolicLink() ? followLink(path) : undefined
  const attributes = readAttributes(link?.target ?? path, METADATA_PREFIX)
  return {
    path: path.toString(),
    type: typeOf(link ? link.stats : stats),
    size: stats.size,
    mode: stats.mode,
    targetMode: link?.stats?.mode,
    owner: names.user(stats.uid),
    group: names.group(stats.gid),
    modified: stats.mtimeMs,
    target: link?.target,
    metadata: attributes.length
      ? Object.fromEntries(attributes.map(([name, value]) => [name.slice(METADATA_PREFIX.length), value.toString()]))
      : undefined,
  }
}

/** Undefined if the path went away in the meantime. */
export function unlessGone<T>(look: () => T): T | undefined {
  try {
    return look()
  } catch (error) {
    if (hasCode(error, 'ENOENT', 'ENOTDIR', 'ESRCH')) return undefined
    throw error
  }
}

/** The paths in a directory, sorted. They are bytes, as a name need not be UTF-8. */
export function childrenOf(directory: Buffer): Buffer[] {
  const prefix = directory.length === 1 ? directory : Buffer.concat([directory, Buffer.from('/')])
  const names = unlessGone(() => readdirSync(directory, { encoding: 'latin1' })) ?? []
  return names.sort().map((name) => Buffer.concat([prefix, Buffer.from(name, 'latin1')]))
}

export function requireDirectory(path: string): void {
  if (!statSync(path).isDirectory()) throw new BerthError('invalid_argument', `${path} is not a directory`)
}
