import { readFileSync } from 'node:fs'
import { isIPv4 } from 'node:net'
import { join } from 'node:path'
import { parseEnv } from 'node:util'
import { BerthError, hasCode } from '../common/errors.ts'
import { shellQuote } from '../common/shell.ts'

// The file in which `berth up` tells clients its address and first key.

export const DEFAULT_DATA_FOLDER = '/var/lib/berth'
export const API_KEY = /^e2b_[0-9a-f]{40}$/

export const envFileIn = (dataFolder: string) => join(dataFolder, 'env')

export const isLoopback = (host: string) =>
  /^(localhost|::1|\[::1\])$/.test(host) || (isIPv4(host) && host.startsWith('127.'))

/** Names under `localhost` reach this machine with no DNS. */
export const sandboxDomain = ({ host, hostname }: URL) =>
  isLoopback(hostname) ? host.replace(hostname, 'localhost') : host

/** All four addresses are set, or a client would dial E2B's own. */
export const clientVariables = (url: URL, apiKey: string) => ({
  E2B_API_URL: url.origin,
  E2B_SANDBOX_URL: url.origin,
  E2B_VOLUME_API_URL: url.origin,
  E2B_DOMAIN: sandboxDomain(url),
  E2B_API_KEY: apiKey,
})

export const exportLines = (variables: Record<string, string>) =>
  Object.entries(variables)
    .map(([name, value]) => `export ${name}=${shellQuote(value)}\n`)
    .join('')

/** Undefined before the first start. Whatever key stands there becomes an operator's, so it must be a real one. */
export function readEnvFile(path: string): { url: string | undefined; apiKey: string } | undefined {
  let text: string
  try {
    text = new TextDecoder().decode(readFileSync(path))
  } catch (error) {
    if (hasCode(error, 'ENOENT')) return undefined
    throw error
  }
  const { E2B_API_URL: url, E2B_API_KEY: apiKey = '' } = parseEnv(text)
  if (API_KEY.test(apiKey)) return { url, apiKey }
  throw new BerthError(
    'invalid_argument',
    `${path} has no E2B_API_KEY of the form e2b_ and 40 hex digits; mend it, or delete the file to get a new key`,
  )
}
