import { createHmac, createPrivateKey, generateKeyPairSync, type KeyObject, randomBytes, sign } from 'node:crypto'
import { z } from 'zod'
import { type Capability, encodeCapability } from '../identity/capability.ts'
import type { KeyBundle } from '../identity/key-bundle.ts'

/** The control plane's secrets, as it stores them. The last key signs. */
export const Secrets = z.object({
  format: z.literal(1),
  version: z.int().positive(),
  keys: z.array(z.object({ id: z.string(), x: z.string(), d: z.string() })).min(1),
  tokenSecret: z.string(),
})
export type Secrets = z.infer<typeof Secrets>

export function generateSecrets(): Secrets {
  const { x = '', d = '' } = generateKeyPairSync('ed25519').privateKey.export({ format: 'jwk' })
  return { format: 1, version: 1, keys: [{ id: x.slice(0, 8), x, d }], tokenSecret: randomBytes(32).toString('hex') }
}

/** The only code that can make a capability or an access token. No worker, bridge or guest program includes it. */
export class Signer {
  readonly bundle: KeyBundle
  readonly #key: { id: string; secret: KeyObject }
  readonly #tokenSecret: string

  constructor({ version, keys, tokenSecret }: Secrets) {
    const { id, x, d } = keys.at(-1) as Secrets['keys'][number]
    this.bundle = { version, keys: Object.fromEntries(keys.map((key) => [key.id, key.x])) }
    this.#key = { id, secret: createPrivateKey({ format: 'jwk', key: { kty: 'OKP', crv: 'Ed25519', x, d } }) }
    this.#tokenSecret = tokenSecret
  }

  sign(claims: Omit<Capability, 'key'>): string {
    return encodeCapability({ key: this.#key.id, ...claims }, (message) => sign(null, message, this.#key.secret))
  }

  /** Derived, so it is stored nowhere and stays the same through pauses and moves. It names the key that got it. */
  accessToken(sandbox: string, apiKey: string): string {
    return `${apiKey}-${createHmac('sha256', this.#tokenSecret).update(`${sandbox} ${apiKey}`).digest('hex')}`
  }
}
