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
  /** Each file as its chunks in order: the SHA-256 and the length of the bytes before compression. */
  files: z.record(z.string().regex(/^\w[\w.-]*$/), z.array(z.tuple([Digest, z.int().positive().max(MAX_CHUNK)]))),
})
export type Manifest = z.infer<typeof Manifest>
