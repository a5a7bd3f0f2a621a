import { randomUUID } from 'node:crypto'
import * as fs from 'node:fs'
import { dirname, join } from 'node:path'
import type { Extract, Header } from 'tar-stream'
import { mistake } from '../failure.ts'
import type { Tally } from './tally.ts'

const NOT_UTF8 = '\ufffd'

/**
 * Unpacks an archive that a hostile sandbox may have written. Nothing is written outside `target`:
 * an entry's parent must be a real folder that this archive has named, such a folder is never replaced,
 * and all else is made under a new name and renamed into place, which follows no link.
 */
export class Unpacker {
  readonly #folders = new Map<string, Header>()
  readonly #files = new Set<string>()
  readonly #partialName = `.berth-${randomUUID()}`

  /** The archive holds one thing called `name`, which becomes `target`. With the name `.`, only its contents count. */
  constructor(
    private readonly name: string,
    private readonly target: string,
    private readonly tally: Tally,
  ) {}

  async unpack(archive: Extract): Promise<void> {
    for await (const entry of archive) {
      const { header } = entry
      const path = this.#pathOf(header.name)
      if (path === this.target) fs.mkdirSync(dirname(path), { recursive: true })
      else if (!this.#folders.has(dirname(path))) throw this.#refusal(header.name)
      if (header.type === 'directory') this.#addFolder(path, header)
      else await this.#addOther(path, header, entry as AsyncIterable<Buffer>)
      entry.resume()
    }
    if (this.name === '.') this.#folders.delete(this.target)
    // Last, as a folder may be read-only, and its time changes with each entry.
    for (const [path, header] of [...this.#folders].reverse()) setAttributes(path, header)
  }

  #pathOf(name: string): string {
    if (name.includes(NOT_UTF8)) throw mistake(`the name ${name} is not UTF-8\nPack it with \`berth exec\` and tar`)
    const parts = name.split('/').filter((part) => part !== '' && part !== '.')
    const isInside =
      !name.startsWith('/') && !parts.includes('..') && (this.name === '.' || parts.shift() === this.name)
    if (!isInside) throw this.#refusal(name)
    return join(this.target, ...parts)
  }

  #refusal(name: string): Error {
    return mistake(
      `the sandbox sent ${JSON.stringify(name)}, which could lead outside ${this.target}; the copy stopped`,
    )
  }

  #addFolder(path: string, header: Header): void {
    const existing = fs.lstatSync(path, { throwIfNoEntry: false })
    if (existing && !existing.isDirectory()) throw mistake(`${path} is no folder, and a folder cannot replace it`)
    if (!existing) fs.mkdirSync(path, path === this.target && this.name === '.' ? 0o777 : 0o700)
    this.#folders.set(path, header)
  }

  async #addOther(path: string, header: Header, bytes: AsyncIterable<Buffer>): Promise<void> {
    if (!['file', 'link', 'symlink'].includes(header.type)) return this.tally.skip(path)
    if (fs.lstatSync(path, { throwIfNoEntry: false })?.isDirectory())
      throw mistake(`${path} is a folder, and a file cannot replace it`)
    const partial = join(dirname(path), this.#partialName)
    try {
      if (header.type === 'symlink') fs.symlinkSync(header.linkname, partial)
      else if (header.type === 'link') fs.linkSync(this.#earlierFile(header.linkname), partial)
      else await writeNew(partial, header, bytes)
      fs.renameSync(partial, path)
    } finally {
      fs.rmSync(partial, { force: true })
    }
    if (header.type === 'symlink') this.#files.delete(path)
    else this.#files.add(path)
    this.tally.addFile()
  }

  #earlierFile(name: string): string {
    const path = this.#pathOf(name)
    if (!this.#files.has(path)) throw this.#refusal(name)
    return path
  }
}

async function writeNew(path: string, header: Header, bytes: AsyncIterable<Buffer>): Promise<void> {
  const fd = fs.openSync(path, 'wx', 0o600)
  try {
    for await (const chunk of bytes) fs.writeFileSync(fd, chunk)
  } finally {
    fs.closeSync(fd)
  }
  setAttributes(path, header)
}

/** Set-uid and its like are dropped, as is write access for others: the file now belongs to whoever ran the copy, who may be root. */
function setAttributes(path: string, { mode, mtime }: Header): void {
  fs.chmodSync(path, mode & 0o775)
  fs.utimesSync(path, new Date(), mtime)
}
