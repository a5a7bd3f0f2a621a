import { z } from 'zod'
import { Digest } from '../wire/cluster-calls.ts'
import { MAX_CHUNK } from './chunker.ts'

/** What a snapshot leaves out and cannot be restored without. Image, agent and runtime are artifacts' digests. */
export const Pins = z.object({
  image: Digest,
  agent: Digest,
  runtime: z.object({ name: z.string(), build: Digest }),
  cpuFeatures: z.array(z.string()),
})
export type Pins = z.infer<typeof Pins>

/** The ID of the snapshot that wrote it, and a random part. */
export const PackName = z.string().regex(/^[a-z0-9]{1,64}\/[0-9a-f-]{36}$/)

/** Compressed chunks end to end in one blob. Listed are those that the snapshot uses: digest, offset and length. */
export const Pack = z.object({
  name: PackName,
  version: z.string(),
  size: z.int().positive(),
  chunks: z.array(z.tuple([Digest, z.int().nonnegative(), z.int().positive()])),
})
export type Pack = z.infer<typeof Pack>

export const MANIFEST_FORMAT = 1

export const Manifest = z.object({
  format: z.literal(MANIFEST_FORMAT, 'it was written by a newer Berth'),
  pins: Pins,
  /** Each chunk is its offset, and the SHA-256 and length of its bytes before compression. The rest is zeros. */
  files: z.record(
    z.string().regex(/^\w[\w.-]*$/),
    z.object({
      size: z.int().nonnegative(),
      chunks: z.array(z.tuple([z.int().nonnegative(), Digest, z.int().positive().max(MAX_CHUNK)])),
    }),
  ),
  /** In a bucket, where the chunks are. */
  packs: z.array(Pack).optional(),
})
export type Manifest = z.infer<typeof Manifest>
