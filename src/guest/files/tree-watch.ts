import { closeSync, lstatSync, readdirSync } from 'node:fs'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { readSome } from '../../linux/descriptors.ts'
import { addWatch, IN, inotifyEvents, openInotify, removeWatch } from '../../linux/inotify.ts'
import type { FileEvent } from '../../wire/guest-messages.ts'
import type { WatchTarget } from '../../wire/operations.ts'
import { whileReadable } from '../loop.ts'
import { scratch } from '../scratch.ts'
import { describe, requireDirectory, unlessGone } from './entries.ts'
import { pathOf } from './tree.ts'

const eventTypes: [mask: number, type: FileEvent['type']][] = [
  [IN.create | IN.movedTo, 'create'],
  [IN.modify, 'write'],
  [IN.attributes, 'chmod'],
  [IN.movedFrom, 'rename'],
  [IN.delete, 'remove'],
]
const WATCHED = eventTypes.reduce((all, [mask]) => all | mask, IN.deleteSelf | IN.onlyDirectory)

export const eventsLost = () =>
  new BerthError('limit_reached', 'the watch fell too far behind and missed events; list the folder and watch again')

interface WatchListener {
  /** Throwing here fails the watch. */
  event(event: FileEvent): void
  failed(error: unknown): void
}

/** Watches a directory, and if asked all those below it, including ones that appear later. */
export class TreeWatch {
  readonly #root: string
  #fd: number | undefined
  /** Each watched directory's path from the root. */
  readonly #directories = new Map<number, string>()

  constructor(
    private readonly target: WatchTarget,
    private readonly listener: WatchListener,
  ) {
    this.#root = pathOf(target)
    requireDirectory(this.#root)
    const fd = openInotify()
    this.#fd = fd
    try {
      this.#add(fd, '', false)
    } catch (error) {
      this.close()
      throw error
    }
    whileReadable(fd, () => this.poll())
  }

  /** Delivers the events that are waiting. */
  poll(): void {
    const fd = this.#fd
    if (fd === undefined) return
    try {
      const bytes = scratch.subarray(0, Math.max(0, readSome(fd, scratch)))
      for (const { watch, mask, name } of inotifyEvents(bytes)) this.#handle(fd, watch, mask, name)
    } catch (error) {
      this.close()
      this.listener.failed(error)
    }
  }

  close(): void {
    if (this.#fd === undefined) return
    whileReadable(this.#fd, undefined)
    closeSync(this.#fd)
    this.#fd = undefined
  }

  #handle(fd: number, watch: number, mask: number, child: string): void {
    if (mask & IN.overflow) throw eventsLost()
    const directory = this.#directories.get(watch)
    if (directory === undefined) return
    if (mask & (IN.deleteSelf | IN.ignored)) {
      if (directory === '') throw new BerthError('not_found', `${this.#root} was removed while it was being watched`)
      this.#directories.delete(watch)
    }
    if (child === '') return
    const name = join(directory, child)
    for (const [bits, type] of eventTypes) if (mask & bits) this.#emit(name, type)
    if (!this.target.recursive || !(mask & IN.isDirectory)) return
    if (mask & IN.movedFrom) this.#forget(fd, name)
    if (mask & (IN.create | IN.movedTo)) unlessGone(() => this.#add(fd, name, Boolean(mask & IN.create)))
  }

  #emit(name: string, type: FileEvent['type']): void {
    const present = this.target.includeEntry && type !== 'remove' && type !== 'rename'
    this.listener.event({ name, type, entry: present ? unlessGone(() => describe(join(this.#root, name))) : undefined })
  }

  /** A new directory may have been filled before its watch began, so `announce` reports what is already in it. */
  #add(fd: number, directory: string, announce: boolean): void {
    const path = join(this.#root, directory)
    this.#directories.set(addWatch(fd, path, WATCHED), directory)
    if (!this.target.recursive) return
    for (const child of readdirSync(path, { withFileTypes: true })) {
      const name = join(directory, child.name)
      if (announce) this.#emit(name, 'create')
      if (announce && child.isFile() && unlessGone(() => lstatSync(join(path, child.name)))?.size)
        this.#emit(name, 'write')
      if (child.isDirectory()) unlessGone(() => this.#add(fd, name, announce))
    }
  }

  #forget(fd: number, gone: string): void {
    for (const [watch, directory] of this.#directories) {
      if (directory !== gone && !directory.startsWith(`${gone}/`)) continue
      removeWatch(fd, watch)
      this.#directories.delete(watch)
    }
  }
}
