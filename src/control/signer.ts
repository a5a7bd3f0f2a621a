import { createHmac, createPrivateKey, generateKeyPairSync, type KeyObject, randomBytes, sign } from 'node:crypto'
import { z } from 'zod'
import { type Capability, encodeCapability } from '../identity/capability.ts'
import type { KeyBundle } from '../identity/key-bundle.ts'
import { seal, unseal } from './sealing.ts'

const SigningKey = z.object({ id: z.string(), x: z.string(), d: z.string() })
export type SigningKey = z.infer<typeof SigningKey>

/** The last of `keys` signs. Those before it, and the `next`, are only published. */
export const Secrets = z.object({
  version: z.int().positive(),
  keys: z.array(SigningKey).min(1),
  next: SigningKey.optional(),
  /** When the keys before the last can go. */
  retireAt: z.number().optional(),
  tokenSecret: z.string(),
})
export type Secrets = z.infer<typeof Secrets>

export function generateSigningKey(): SigningKey {
  const { x = '', d = '' } = generateKeyPairSync('ed25519').privateKey.export({ format: 'jwk' })
  return { id: x.slice(0, 8), x, d }
}

export const generateSecrets = (): Secrets => ({
  version: 1,
  keys: [generateSigningKey()],
  tokenSecret: randomBytes(32).toString('hex'),
})

function keysOf({ version, keys, next }: Secrets): { bundle: KeyBundle; id: string; secret: KeyObject } {
  const { id, x, d } = keys.at(-1) as SigningKey
  const published = [...keys, ...(next ? [next] : [])].map((key) => [key.id, key.x])
  const secret = createPrivateKey({ format: 'jwk', key: { kty: 'OKP', crv: 'Ed25519', x, d } })
  return { bundle: { version, keys: Object.fromEntries(published) }, id, secret }
}

export type TokenKind = 'access' | 'traffic' | 'upload'

/** The only code that can make a capability or an access token. No worker, bridge or guest program includes it. */
export class Signer {
  #key: ReturnType<typeof keysOf>
  readonly #tokenSecret: string

  constructor(secrets: Secrets) {
    this.#key = keysOf(secrets)
    this.#tokenSecret = secrets.tokenSecret
  }

  get bundle(): KeyBundle {
    return this.#key.bundle
  }

  /** Rotation changes the signing keys alone. */
  load(secrets: Secrets): void {
    this.#key = keysOf(secrets)
  }

  sign(claims: Omit<Capability, 'key'>): string {
    return encodeCapability({ key: this.#key.id, ...claims }, (message) => sign(null, message, this.#key.secret))
  }

  /**
   * Derived, so it is stored nowhere and stays the same through pauses and moves. It names the key that got it.
   * An `access` token is for all that the agent does, and a `traffic` token for private ports alone.
   */
  token(kind: TokenKind, sandbox: string, apiKey: string): string {
    return `${apiKey}-${this.#derive(`${kind} ${sandbox} ${apiKey}`).toString('hex')}`
  }

  /** Encrypts text for the database. It opens again only for the same tenant. */
  seal(text: string, tenant: string): string {
    return seal(text, this.#derive(`seal ${tenant}`))
  }

  unseal(sealed: string, tenant: string): string {
    return unseal(sealed, this.#derive(`seal ${tenant}`))
  }

  #derive(label: string): Buffer {
    return createHmac('sha256', this.#tokenSecret).update(label).digest()
  }
}
