import { chownSync, lstatSync, mkdirSync, renameSync, rmdirSync, statSync, unlinkSync } from 'node:fs'
import { dirname } from 'node:path'
import { BerthError, hasCode } from '../../common/errors.ts'
import type { Entry } from '../../wire/guest-messages.ts'
import type { Arguments, AtPath } from '../../wire/operations.ts'
import type { Stream } from '../../wire/stream.ts'
import { breathe } from '../loop.ts'
import { findUser, ownerNames, resolvePath, type User } from '../users.ts'
import { childrenOf, describe, requireDirectory, unlessGone } from './entries.ts'

// As with E2B, file calls have root's access. The user gives the home folder, and owns what is created.

export const pathOf = ({ path, user }: AtPath) => resolvePath(path, findUser(user))

export function ensureDirectory(path: string, owner: User): void {
  const stats = statSync(path, { throwIfNoEntry: false })
  if (stats?.isDirectory()) return
  if (stats) throw new BerthError('invalid_argument', `${path} is not a directory`)
  ensureDirectory(dirname(path), owner)
  mkdirSync(path, 0o755)
  chownSync(path, owner.uid, owner.gid)
}

export function stat(args: AtPath): Entry {
  const path = pathOf(args)
  const entry = unlessGone(() => describe(path))
  if (!entry) throw new BerthError('not_found', `${path}: no such file or directory`)
  return entry
}

export function makeDirectory(args: AtPath): Entry {
  const path = pathOf(args)
  if (statSync(path, { throwIfNoEntry: false })?.isDirectory()) {
    throw new BerthError('already_exists', `${path} already exists`)
  }
  ensureDirectory(path, findUser(args.user))
  return describe(path)
}

export function move(args: Arguments['move']): Entry {
  const user = findUser(args.user)
  const [from, to] = [resolvePath(args.path, user), resolvePath(args.to, user)]
  lstatSync(from)
  ensureDirectory(dirname(to), user)
  renameSync(from, to)
  return describe(to)
}

export async function remove(args: AtPath): Promise<void> {
  if (args.path === '') throw new BerthError('invalid_argument', 'the path to remove is empty')
  await removeTree(Buffer.from(pathOf(args)))
}

async function removeTree(path: Buffer): Promise<void> {
  try {
    unlessGone(() => unlinkSync(path))
  } catch (error) {
    if (!hasCode(error, 'EISDIR', 'EPERM') || !lstatSync(path).isDirectory()) throw error
    for (const child of childrenOf(path)) await removeTree(child)
    unlessGone(() => rmdirSync(path))
  }
  await breathe()
}

/** Sends one entry to a message, depth first and in order of name. Links below the top are not followed. */
export async function listDirectory(args: Arguments['listDirectory'], stream: Stream): Promise<void> {
  const top = pathOf(args)
  requireDirectory(top)
  const names = ownerNames()
  const list = async (directory: Buffer, depth: number) => {
    for (const path of childrenOf(directory)) {
      const entry = unlessGone(() => describe(path, names))
      if (entry) stream.send(entry)
      await stream.writable()
      await breathe()
      if (depth > 1 && entry?.type === 'directory' && !entry.target) await list(path, depth - 1)
    }
  }
  await list(Buffer.from(top), args.depth)
}
