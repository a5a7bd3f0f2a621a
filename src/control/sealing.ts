import { createCipheriv, createDecipheriv, randomBytes } from 'node:crypto'

const CIPHER = 'aes-256-gcm'

export function seal(text: string, key: Buffer): string {
  const nonce = randomBytes(12)
  const cipher = createCipheriv(CIPHER, key, nonce)
  const parts = [nonce, Buffer.concat([cipher.update(text), cipher.final()]), cipher.getAuthTag()]
  return parts.map((part) => part.toString('base64')).join('.')
}

/** Throws if it was sealed with another key, or has been changed. */
export function unseal(sealed: string, key: Buffer): string {
  const [nonce, body, tag] = sealed.split('.').map((part) => Buffer.from(part, 'base64')) as [Buffer, Buffer, Buffer]
  const cipher = createDecipheriv(CIPHER, key, nonce, { authTagLength: 16 }).setAuthTag(tag)
  return Buffer.concat([cipher.update(body), cipher.final()]).toString()
}
