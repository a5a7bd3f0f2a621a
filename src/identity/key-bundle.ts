import { createPublicKey, type KeyObject, verify } from 'node:crypto'
import { z } from 'zod'
import { type Capability, decodeCapability } from './capability.ts'
import { deny, type Refusal } from './verdict.ts'

/** The public halves of the signing keys: raw Ed25519 keys in base64url, by key ID. */
export const KeyBundle = z.object({ version: z.int().positive(), keys: z.record(z.string(), z.base64url().length(43)) })
export type KeyBundle = z.infer<typeof KeyBundle>

const REMEMBERED_TOKENS = 10_000

/** Checks signatures against the newest bundle it has seen. With no bundle it denies everything. */
export class Verifier {
  #bundle: KeyBundle | undefined
  #keys = new Map<string, KeyObject>()
  readonly #verified = new Map<string, Capability>()

  get bundle(): KeyBundle | undefined {
    return this.#bundle
  }

  install(bundle: KeyBundle): void {
    if (bundle.version <= (this.#bundle?.version ?? 0)) return
    this.#keys = new Map(
      Object.entries(bundle.keys).map(([id, x]) => [
        id,
        createPublicKey({ format: 'jwk', key: { kty: 'OKP', crv: 'Ed25519', x } }),
      ]),
    )
    this.#bundle = bundle
    this.#verified.clear()
  }

  /** Only the signature is remembered: expiry, scope and identity are the caller's to check on every use. */
  verify(token: string): Capability | Refusal {
    const known = this.#verified.get(token)
    if (known) return known
    const decoded = decodeCapability(token)
    if (!decoded) return deny('malformed')
    const key = this.#keys.get(decoded.capability.key)
    if (!key) return deny('unknown_key')
    if (!verify(null, decoded.signed, key, decoded.signature)) return deny('signature')
    if (this.#verified.size >= REMEMBERED_TOKENS) this.#verified.clear()
    this.#verified.set(token, decoded.capability)
    return decoded.capability
  }
}
