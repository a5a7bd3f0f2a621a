import * as fs from 'node:fs'
import { dirname } from 'node:path'
import { BerthError, hasCode } from '../../common/errors.ts'
import { readAttributes, removeAttribute, setAttribute } from '../../linux/file-attributes.ts'
import { O_CLOEXEC } from '../../linux/libc.ts'
import { release } from '../../wire/buffers.ts'
import type { WrittenFile } from '../../wire/guest-messages.ts'
import type { Arguments } from '../../wire/operations.ts'
import { jsonIn, Kind, type Stream } from '../../wire/stream.ts'
import { breathe } from '../loop.ts'
import { scratch } from '../scratch.ts'
import { findUser, resolvePath, type User } from '../users.ts'
import { isKernelFile, METADATA_PREFIX, unlessGone } from './entries.ts'
import { ensureDirectory } from './tree.ts'

/** Uploads grow here, out of sight of watchers, and replace their targets only once they are whole. */
export const STAGING = '/.berth/uploads'

const { O_CREAT, O_NOCTTY, O_NONBLOCK, O_RDWR, O_TRUNC, O_WRONLY } = fs.constants
let staged = 0

export function writeAll(fd: number, bytes: Buffer): void {
  for (let at = 0; at < bytes.length; ) at += fs.writeSync(fd, bytes, at)
}

function stage(path: string): number {
  const create = () => fs.openSync(path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0o644)
  const fd = unlessGone(create)
  if (fd !== undefined) return fd
  // Root can remove the folder.
  fs.mkdirSync(STAGING, { mode: 0o700, recursive: true })
  return create()
}

class Upload {
  readonly #temporary = `${STAGING}/${staged++}`
  readonly #fd: number
  #size = 0
  #renamed = false

  constructor(
    readonly path: string,
    private readonly owner: User,
    private readonly metadata: Record<string, string>,
  ) {
    const old = unlessGone(() => fs.statSync(path, { throwIfNoEntry: false }))
    if (old?.isDirectory()) throw new BerthError('invalid_argument', `${path} is a directory`)
    if (old?.isFIFO()) throw new BerthError('invalid_argument', `${path} is not a regular file`)
    this.#fd = stage(this.#temporary)
  }

  append(bytes: Buffer): void {
    try {
      writeAll(this.#fd, bytes)
    } catch (error) {
      throw Object.assign(error as Error, { path: this.path })
    }
    this.#size += bytes.length
  }

  async commit(): Promise<void> {
    let target = this.path
    let old = fs.lstatSync(target, { throwIfNoEntry: false })
    if (!old) ensureDirectory(dirname(target), this.owner)
    else if (old.isSymbolicLink()) {
      target = unlessGone(() => fs.realpathSync(target)) ?? target
      old = fs.lstatSync(target)
    }
    const replaceable = !old || (old.isFile() && old.nlink === 1)
    if (!replaceable || !this.#renameOnto(target, old)) await this.#copyInto(target)
  }

  close(): void {
    fs.closeSync(this.#fd)
    if (!this.#renamed) fs.rmSync(this.#temporary, { force: true })
  }

  /** Returns false if the target is on another file system. */
  #renameOnto(target: string, old: fs.Stats | undefined): boolean {
    fs.fchownSync(this.#fd, this.owner.uid, this.owner.gid)
    if (old) fs.fchmodSync(this.#fd, old.mode & 0o777)
    this.#label(this.#temporary)
    try {
      fs.renameSync(this.#temporary, target)
    } catch (error) {
      if (hasCode(error, 'EXDEV', 'EBUSY')) return false
      throw Object.assign(error as Error, { path: this.path })
    }
    this.#renamed = true
    // Watchers expect a write, and a rename alone is only a create.
    fs.ftruncateSync(this.#fd, this.#size)
    return true
  }

  /** For a target that a rename cannot serve: a hard link, a device, another file system. */
  async #copyInto(target: string): Promise<void> {
    const { bavail, bsize, blocks } = fs.statfsSync(dirname(target))
    if (blocks > 0 && bavail * bsize < this.#size) throw new BerthError('disk_full', `${target}: the disk is full`)
    const fd = fs.openSync(target, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0o644)
    try {
      for (let at = 0; at < this.#size; at += scratch.length) {
        writeAll(fd, scratch.subarray(0, fs.readSync(this.#fd, scratch, 0, scratch.length, at)))
        await breathe()
      }
      if (!fs.fstatSync(fd).isFile() || isKernelFile(target)) return
      fs.fchownSync(fd, this.owner.uid, this.owner.gid)
      const file = fs.realpathSync(target)
      for (const [name] of readAttributes(file, METADATA_PREFIX)) removeAttribute(file, name)
      this.#label(file)
    } finally {
      fs.closeSync(fd)
    }
  }

  #label(path: string): void {
    for (const [key, value] of Object.entries(this.metadata))
      setAttribute(path, METADATA_PREFIX + key, Buffer.from(value))
  }
}

export async function writeFiles(args: Arguments['writeFiles'], stream: Stream): Promise<void> {
  const user = findUser(args.user)
  let record = await stream.next()
  while (record.kind === Kind.message) {
    const upload = new Upload(resolvePath((jsonIn(record) as WrittenFile).path, user), user, args.metadata)
    try {
      for (record = await stream.next(); record.kind === Kind.bytes; record = await stream.next()) {
        upload.append(record.payload)
        release(record.payload)
      }
      await upload.commit()
    } finally {
      upload.close()
    }
    stream.send({ path: upload.path } satisfies WrittenFile)
    await breathe()
  }
}
