import {
  createCipheriv,
  createDecipheriv,
  createHmac,
  createPrivateKey,
  generateKeyPairSync,
  type KeyObject,
  randomBytes,
  sign,
} from 'node:crypto'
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

export type TokenKind = 'access' | 'traffic'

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

  /**
   * Derived, so it is stored nowhere and stays the same through pauses and moves. It names the key that got it.
   * An `access` token is for all that the agent does, and a `traffic` token for private ports alone.
   */
  token(kind: TokenKind, sandbox: string, apiKey: string): string {
    return `${apiKey}-${this.#derive(`${kind} ${sandbox} ${apiKey}`).toString('hex')}`
  }

  /** Encrypts text for the database. It opens again only for the same tenant. */
  seal(text: string, tenant: string): string {
    const nonce = randomBytes(12)
    const cipher = createCipheriv('aes-256-gcm', this.#derive(`seal ${tenant}`), nonce)
    return [nonce, Buffer.concat([cipher.update(text), cipher.final()]), cipher.getAuthTag()]
      .map((part) => part.toString('base64'))
      .join('.')
  }

  unseal(sealed: string, tenant: string): string {
    const [nonce, body, tag] = sealed.split('.').map((part) => Buffer.from(part, 'base64')) as [Buffer, Buffer, Buffer]
    const cipher = createDecipheriv('aes-256-gcm', this.#derive(`seal ${tenant}`), nonce, {
      authTagLength: 16,
    }).setAuthTag(tag)
    return Buffer.concat([cipher.update(body), cipher.final()]).toString()
  }

  #derive(label: string): Buffer {
    return createHmac('sha256', this.#tokenSecret).update(label).digest()
  }
}
