import 'reflect-metadata'
import * as x509 from '@peculiar/x509'
import { certificateName, type PeerName, type TlsCredentials } from '../channels/cluster-network.ts'
import { HOUR } from '../common/limits.ts'

const ALGORITHM = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' }
const YEAR = 365 * 24 * HOUR
const SUBJECT = 'CN=Berth cluster'

/** In PEM. */
export interface AuthorityKeys {
  cert: string
  key: string
}

const validity = (years: number) => ({
  notBefore: new Date(Date.now() - HOUR),
  notAfter: new Date(Date.now() + years * YEAR),
})
const newKeys = () => crypto.subtle.generateKey(ALGORITHM, true, ['sign', 'verify'])
const privatePem = async (key: CryptoKey) =>
  x509.PemConverter.encode(await crypto.subtle.exportKey('pkcs8', key), 'PRIVATE KEY')

/** A new key pair: the private half in PEM, and the public half as base64 SPKI, to be certified. */
export async function generatePeerKey(): Promise<{ key: string; publicKey: string }> {
  const { privateKey, publicKey } = await newKeys()
  const spki = await crypto.subtle.exportKey('spki', publicKey)
  return { key: await privatePem(privateKey), publicKey: Buffer.from(spki).toString('base64') }
}

export async function generateAuthority(): Promise<AuthorityKeys> {
  const keys = await newKeys()
  const certificate = await x509.X509CertificateGenerator.createSelfSigned({
    ...{ name: SUBJECT, keys, signingAlgorithm: ALGORITHM, ...validity(20) },
    extensions: [
      new x509.BasicConstraintsExtension(true, 0, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign, true),
    ],
  })
  return { cert: certificate.toString('pem'), key: await privatePem(keys.privateKey) }
}

/** Vouches, for a year, that the holder of this public key is that peer. */
export async function certify(
  authority: AuthorityKeys,
  peer: PeerName,
  publicKey: string,
): Promise<Omit<TlsCredentials, 'key'>> {
  const name = certificateName(peer)
  const signingKey = await crypto.subtle.importKey(
    'pkcs8',
    x509.PemConverter.decodeFirst(authority.key),
    ALGORITHM,
    false,
    ['sign'],
  )
  const certificate = await x509.X509CertificateGenerator.create({
    ...{
      subject: `O=Berth, CN=${peer.role}`,
      issuer: SUBJECT,
      signingKey,
      signingAlgorithm: ALGORITHM,
      ...validity(1),
    },
    publicKey: new x509.PublicKey(publicKey),
    extensions: [
      new x509.SubjectAlternativeNameExtension([{ type: 'dns', value: name }]),
      new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth, x509.ExtendedKeyUsage.clientAuth]),
    ],
  })
  return { ca: authority.cert, cert: certificate.toString('pem') }
}
