import { generateKeyPairSync } from 'node:crypto'

/** A new key for TLS: the private half in PEM, and the public half as base64 SPKI, to be certified. */
export function generatePeerKey(): { key: string; publicKey: string } {
  const { privateKey, publicKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' })
  return {
    key: privateKey.export({ type: 'pkcs8', format: 'pem' }).toString(),
    publicKey: publicKey.export({ type: 'spki', format: 'der' }).toString('base64'),
  }
}
