import { createCipheriv, createHash } from 'node:crypto'

const keystream = (seed: number | string) =>
  createCipheriv('aes-256-ctr', createHash('sha256').update(String(seed)).digest(), Buffer.alloc(16))

/** Incompressible bytes that the seed decides. */
export const seededBytes = (seed: number | string, length: number): Buffer =>
  keystream(seed).update(Buffer.alloc(length))

/** Draws whole numbers below a bound, in an order that the seed decides. */
export function seededDraws(seed: number | string): (below: number) => number {
  const stream = keystream(seed)
  return (below) => stream.update(Buffer.alloc(6)).readUIntLE(0, 6) % below
}
