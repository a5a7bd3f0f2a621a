import { createPrivateKey, X509Certificate } from 'node:crypto'
import { readFileSync, watchFile } from 'node:fs'
import { createSecureContext } from 'node:tls'
import type { KeyPair } from '../channels/cluster-network.ts'
import { BerthError, messageOf } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'

// The supervisor reads these, as the unprivileged control process may not be able to.

export function readTlsFiles(paths: KeyPair): KeyPair {
  try {
    const files = { cert: readFileSync(paths.cert, 'utf8'), key: readFileSync(paths.key, 'utf8') }
    if (!new X509Certificate(files.cert).checkPrivateKey(createPrivateKey(files.key)))
      throw new Error('they do not match')
    // The check above reads only the chain's first certificate, and a later one may be half written.
    createSecureContext(files)
    return files
  } catch (error) {
    throw new BerthError(
      'invalid_argument',
      `cannot use ${paths.cert} and ${paths.key} as a PEM certificate and its key: ${messageOf(error)}`,
    )
  }
}

/** A pair that is half replaced, or broken, leaves the last good one in use. */
export function watchTlsFiles(
  paths: KeyPair,
  inUse: KeyPair,
  changed: (files: KeyPair) => void,
  say: (line: string) => void,
): void {
  const reload = () => {
    try {
      const files = readTlsFiles(paths)
      if (files.cert === inUse.cert && files.key === inUse.key) return
      inUse = files
      changed(files)
      say(`Reloaded ${paths.cert}`)
    } catch (error) {
      say(`Keeping the old certificate: ${messageOf(error)}`)
    }
  }
  for (const path of [paths.cert, paths.key]) watchFile(path, { interval: SECOND }, reload)
  // Minutes of set-up may have passed since they were read.
  reload()
}
