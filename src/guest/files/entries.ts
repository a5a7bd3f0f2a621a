import { lstatSync, readdirSync, readlinkSync, realpathSync, type Stats, statSync } from 'node:fs'
import { dirname, resolve } from 'node:path'
import { BerthError, hasCode } from '../../common/errors.ts'
import { readAttributes } from '../../linux/file-attributes.ts'
import type { Entry } from '../../wire/guest-messages.ts'
import { ownerNames } from '../users.ts'

/** E2B's clients keep a file's metadata in the extended attributes that start so. */
export const METADATA_PREFIX = 'user.e2b.'

const typeOf = (stats?: Stats) => (stats?.isFile() ? 'file' : stats?.isDirectory() ? 'directory' : 'other')

function followLink(path: string | Buffer): { target: string; stats?: Stats } {
  try {
    return { target: realpathSync(path), stats: statSync(path) }
  } catch {
    return { target: resolve(dirname(path.toString()), readlinkSync(path)) }
  }
}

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
