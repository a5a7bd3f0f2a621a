import { randomUUID } from 'node:crypto'
import { mkdirSync, readdirSync, renameSync, rmSync, statSync } from 'node:fs'
import { readFile, rm, utimes, writeFile } from 'node:fs/promises'
import { join } from 'node:path'

const PARTIAL = 'partial-'

function sizeOf(path: string): number {
  const stat = statSync(path)
  return stat.isFile() ? stat.size : readdirSync(path).reduce((sum, name) => sum + sizeOf(join(path, name)), 0)
}

/**
 * One process's copies of files and folders from a bucket. Past its bound the least recently used go, unless they
 * are pinned. Nothing here is trusted: readers check what they get.
 */
export class LocalCache {
  /** The least recently used comes first. */
  readonly #sizes = new Map<string, number>()
  readonly #pins = new Map<string, string[]>()
  #total = 0

  /** Evicts nothing, as guests that outlived the last process have yet to pin what they use. */
  constructor(
    readonly folder: string,
    private readonly bound: number,
  ) {
    mkdirSync(folder, { recursive: true, mode: 0o700 })
    const found = readdirSync(folder).map((name) => ({ name, usedAt: statSync(join(folder, name)).mtimeMs }))
    for (const { name } of found.sort((a, b) => a.usedAt - b.usedAt)) {
      if (name.startsWith(PARTIAL)) rmSync(join(folder, name), { recursive: true })
      else this.#count(name, sizeOf(join(folder, name)))
    }
  }

  async read(name: string): Promise<Buffer | undefined> {
    if (!this.#sizes.has(name)) return undefined
    await this.touch(name)
    return readFile(join(this.folder, name)).catch(() => undefined)
  }

  /** Never fails: a full disk only costs a later fetch. */
  async write(name: string, bytes: Buffer): Promise<void> {
    if (bytes.length > this.bound) return
    const partial = this.#partial()
    try {
      await writeFile(partial, bytes, { mode: 0o600 })
      renameSync(partial, join(this.folder, name))
      await this.admit(name)
    } catch {
      await rm(partial, { force: true }).catch(() => {})
    }
  }

  /** Counts what has been put in the folder under this name. */
  admit(name: string): Promise<void> {
    this.#count(name, sizeOf(join(this.folder, name)))
    return this.trim()
  }

  async touch(name: string): Promise<void> {
    const size = this.#sizes.get(name)
    if (size === undefined) return
    this.#count(name, size)
    await utimes(join(this.folder, name), new Date(), new Date()).catch(() => {})
  }

  /** The names need not be here yet. */
  pin(user: string, names: string[]): void {
    this.#pins.set(user, names)
  }

  async unpin(user: string): Promise<void> {
    const names = this.#pins.get(user) ?? []
    this.#pins.delete(user)
    await Promise.all([...names.map((name) => this.touch(name)), this.trim()])
  }

  async trim(): Promise<void> {
    if (this.#total <= this.bound) return
    const pinned = new Set([...this.#pins.values()].flat())
    const removals: Promise<void>[] = []
    for (const name of this.#sizes.keys()) {
      if (this.#total <= this.bound) break
      if (!pinned.has(name)) removals.push(this.remove(name))
    }
    await Promise.all(removals)
  }

  /** The name is free before this returns its promise, so half a folder is never taken for the whole. */
  async remove(name: string): Promise<void> {
    if (!this.#uncount(name)) return
    const partial = this.#partial()
    await Promise.try(renameSync, join(this.folder, name), partial).catch(() => {})
    await rm(partial, { recursive: true, force: true }).catch(() => {})
  }

  #count(name: string, size: number): void {
    this.#uncount(name)
    this.#sizes.set(name, size)
    this.#total += size
  }

  #uncount(name: string): boolean {
    this.#total -= this.#sizes.get(name) ?? 0
    return this.#sizes.delete(name)
  }

  #partial(): string {
    return join(this.folder, PARTIAL + randomUUID())
  }
}
