import { appendFileSync, existsSync, mkdirSync, rmSync, writeFileSync } from 'node:fs'
import { dirname } from 'node:path'
import { GATEWAY_ADDRESS } from '../wire/egress.ts'
import { GUEST_CA_BUNDLE, GUEST_CA_FILE } from '../wire/guest-layout.ts'

let isConfigured = false

/** Points a new root at its gateway, and has it trust the installation's CA. After that the files are the user's. */
export function configureNetwork(caCertificate: string): void {
  if (isConfigured) return
  isConfigured = true
  if (existsSync(GUEST_CA_FILE)) return
  try {
    for (const file of [GUEST_CA_FILE, GUEST_CA_BUNDLE]) mkdirSync(dirname(file), { recursive: true })
    rmSync('/etc/resolv.conf', { force: true })
    writeFileSync('/etc/resolv.conf', `nameserver ${GATEWAY_ADDRESS}\n`)
    appendFileSync(GUEST_CA_BUNDLE, `\n${caCertificate}\n`)
    writeFileSync(GUEST_CA_FILE, `${caCertificate}\n`)
  } catch {
    // A saved disk may be full, or have anything at these paths. Its owner must still get at it.
  }
}
