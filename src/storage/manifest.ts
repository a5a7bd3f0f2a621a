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
})
export type Manifest = z.infer<typeof Manifest>
