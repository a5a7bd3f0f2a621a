import { randomUUID } from 'node:crypto'
import { type FileHandle, open, readFile, rename } from 'node:fs/promises'
import { dirname } from 'node:path'
import { hasCode } from '../common/errors.ts'

export async function writeSynced(path: string, data: Uint8Array | string): Promise<void> {
  await using file = await open(path, 'w', 0o600)
  await file.writeFile(data)
  await file.datasync()
}

export async function writeAt(file: FileHandle, bytes: Buffer, position: number): Promise<void> {
  for (let at = 0; at < bytes.length; )
    at += (await file.write(bytes, at, bytes.length - at, position + at)).bytesWritten
}

export async function syncPath(path: string): Promise<void> {
  await using file = await open(path, 'r')
  await file.sync()
}

/** Replaces a file whole, readable by its owner alone, so that even a power cut leaves the old or the new. */
export async function replaceFile(path: string, data: Uint8Array | string): Promise<void> {
  const partial = `${path}.${randomUUID()}`
  await writeSynced(partial, data)
  await rename(partial, path)
  await syncPath(dirname(path))
}

export function readIfPresent(path: string): Promise<Buffer | undefined> {
  return readFile(path).catch((error) => (hasCode(error, 'ENOENT') ? undefined : Promise.reject(error)))
}

/** A number above that of every earlier start, even if the file was lost or the clock set back. */
export async function nextBoot(path: string, lastKnown = 0): Promise<number> {
  const boot = Math.max(Date.now(), lastKnown + 1, Number((await readIfPresent(path)) ?? 0) + 1)
  await replaceFile(path, String(boot))
  return boot
}

/** The JSON in a file, which is made first if it does not exist. */
export async function loadOrCreate<T>(path: string, create: () => T | Promise<T>): Promise<T> {
  const stored = await readIfPresent(path)
  if (stored) return JSON.parse(stored.toString())
  const value = await create()
  await replaceFile(path, JSON.stringify(value))
  return value
}
