import 'reflect-metadata'
import * as x509 from '@peculiar/x509'
import { certificateNames, type PeerName, type TlsCredentials } from '../channels/cluster-network.ts'
import { generatePeerKey } from '../channels/peer-keys.ts'
import { DAY, HOUR } from '../common/limits.ts'

const ALGORITHM = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' }
const YEAR = 365 * DAY
const HOST_CERTIFICATE_LIFE = HOUR

/** In PEM. */
export interface AuthorityKeys {
  cert: string
  key: string
}

const validity = (ms: number) => ({ notBefore: new Date(Date.now() - HOUR), notAfter: new Date(Date.now() + ms) })
const newKeys = () => crypto.subtle.generateKey(ALGORITHM, true, ['sign', 'verify'])
const privatePem = async (key: CryptoKey) =>
  x509.PemConverter.encode(await crypto.subtle.exportKey('pkcs8', key), 'PRIVATE KEY')

export async function generateAuthority(name = 'Berth cluster'): Promise<AuthorityKeys> {
  const keys = await newKeys()
  const certificate = await x509.X509CertificateGenerator.createSelfSigned({
    name: `CN=${name}`,
    keys,
    signingAlgorithm: ALGORITHM,
    ...validity(20 * YEAR),
    extensions: [
      new x509.BasicConstraintsExtension(true, 0, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign, true),
      await x509.SubjectKeyIdentifierExtension.create(keys.publicKey),
    ],
  })
  return { cert: certificate.toString('pem'), key: await privatePem(keys.privateKey) }
}

async function issue(authority: AuthorityKeys, names: string[], publicKey: string, lifeMs: number): Promise<string> {
  const issuer = new x509.X509Certificate(authority.cert)
  const secret = x509.PemConverter.decodeFirst(authority.key)
  const certificate = await x509.X509CertificateGenerator.create({
    subject: 'O=Berth',
    issuer: issuer.subject,
    signingAlgorithm: ALGORITHM,
    ...validity(lifeMs),
    signingKey: await crypto.subtle.importKey('pkcs8', secret, ALGORITHM, false, ['sign']),
    publicKey: new x509.PublicKey(publicKey),
    extensions: [
      new x509.SubjectAlternativeNameExtension(names.map((value) => ({ type: 'dns' as const, value }))),
      new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth, x509.ExtendedKeyUsage.clientAuth]),
      await x509.AuthorityKeyIdentifierExtension.create(issuer.publicKey),
    ],
  })
  return certificate.toString('pem')
}

/** Vouches that the holder of this public key is that peer. */
export async function certify(
  authority: AuthorityKeys,
  peer: PeerName,
  publicKey: string,
  lifeMs: number,
): Promise<Omit<TlsCredentials, 'key'>> {
  return { ca: authority.cert, cert: await issue(authority, certificateNames(peer), publicKey, lifeMs) }
}

/** A new key, and a short-lived certificate for one host name. */
export async function certifyHost(authority: AuthorityKeys, host: string): Promise<{ cert: string; key: string }> {
  const { key, publicKey } = generatePeerKey()
  return { key, cert: await issue(authority, [host], publicKey, HOST_CERTIFICATE_LIFE) }
}
