import { mkdtempSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { getCACertificates, setDefaultCACertificates } from 'node:tls'
import { certifyHost, generateAuthority } from '../../src/control/certificates.ts'

/** A certificate for `localhost` and its key, as files, from a CA that this process then trusts. */
export async function localhostCertificate() {
  const folder = mkdtempSync(join(tmpdir(), 'berth-tls-'))
  const authority = await generateAuthority('Berth test')
  setDefaultCACertificates([...getCACertificates(), authority.cert])
  const paths = { ca: join(folder, 'ca.pem'), cert: join(folder, 'cert.pem'), key: join(folder, 'key.pem') }
  const issue = () => certifyHost(authority, 'localhost')
  const pair = await issue()
  writeFileSync(paths.ca, authority.cert)
  writeFileSync(paths.cert, pair.cert)
  writeFileSync(paths.key, pair.key)
  return { folder, paths, pair, issue }
}
