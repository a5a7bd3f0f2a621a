import { randomUUID } from 'node:crypto'
import { z } from 'zod'
import { BerthError } from '../common/errors.ts'
import { parse, parseJson } from '../common/parse.ts'
import type { Blobs } from './blobs.ts'

const KEY = 'store.json'
const STORE_FORMAT = 1

const Claim = z.object({
  format: z.literal(STORE_FORMAT, 'it was written by a newer Berth'),
  cluster: z.string(),
  id: z.string(),
})

/** Gives a store to the first cluster that uses it, and returns the store's own ID. */
export async function claim(blobs: Blobs, cluster: string): Promise<string> {
  const ours = Buffer.from(JSON.stringify({ format: STORE_FORMAT, cluster, id: randomUUID() }))
  const bytes = (await blobs.get(KEY)) ?? (await blobs.putIfAbsent(KEY, ours))
  const what = `${KEY} in ${blobs.name}`
  const standing = parse(Claim, parseJson(bytes, what), what)
  if (standing.cluster === cluster) return standing.id
  throw new BerthError(
    'wrong_state',
    `the store ${blobs.name} belongs to cluster ${standing.cluster}, and this is ${cluster}, which would delete that ` +
      `one's snapshots. Use another store or that cluster's database; or, to give its snapshots up, delete ${KEY} there`,
  )
}
