import type { Page } from './blobs.ts'
import type { Manifest } from './manifest.ts'

/** Takes a chunk as it is stored, or the reason why it cannot be had. Throws `snapshot_unusable` unless it is sound. */
export type UseChunk = (digest: string, stored: Buffer | string) => Promise<void>

export interface SnapshotWriter {
  /** Called once for each distinct chunk, several at a time. */
  add(digest: string, bytes: Buffer): Promise<void>
  /** Completes the snapshot. Returns its manifest as stored, once all is durable. */
  commit(manifest: Manifest): Promise<Buffer>
}

/**
 * Where snapshots' bytes are kept. A snapshot shares chunks with its previous one and no other, as the owners of
 * unrelated sandboxes could otherwise probe for each other's data. Dropping one snapshot never hurts another.
 */
export interface Layout {
  begin(id: string, previous: string | undefined): Promise<SnapshotWriter>
  /** Only a complete snapshot has one. */
  manifest(id: string): Promise<Buffer | undefined>
  /** Makes a complete snapshot durable, where its writer may have died before doing so. */
  sync?(id: string): Promise<void>
  read(id: string, manifest: Manifest, digests: string[], use: UseChunk): Promise<void>
  /** Includes the incomplete. */
  list(page: Page): Promise<string[]>
  drop(id: string): Promise<void>
}

export const WIDTH = 8

export const compress = (bytes: Buffer) => Bun.zstdCompress(bytes, { level: 1 })
