import type { IncomingMessage } from 'node:http'
import { hostOf } from '../channels/http-forward.ts'
import { BerthError } from '../common/errors.ts'
import { ENVD_PORT } from '../wire/guest-layout.ts'

const SANDBOX_HOST = /^(\d{1,5})-([a-z0-9]{24})\./
/** Pages of any origin may send these, with any headers. */
const AGENT_PATH = /^\/(files\b|process\.|filesystem\.)/

type Target =
  { to: 'api' } | { to: 'agent'; sandbox: string | undefined } | { to: 'port'; sandbox: string; port: number }

export function parsePort(text: string): number {
  if (/^[1-9]\d{0,4}$/.test(text) && Number(text) <= 0xffff) return Number(text)
  throw new BerthError('invalid_argument', `${JSON.stringify(text)} is not a port`)
}

/** What a request is for. A sandbox's host name decides alone, so a page there cannot reach anything else by it. */
export function targetOf(request: IncomingMessage): Target {
  const { headers, url = '' } = request
  const byHeaders = [undefined, headers['e2b-sandbox-port'] ?? ENVD_PORT, headers['e2b-sandbox-id']]
  const [host, named, sandbox] = SANDBOX_HOST.exec(hostOf(request).toLowerCase()) ?? byHeaders
  if (!sandbox) return AGENT_PATH.test(url) ? { to: 'agent', sandbox: undefined } : { to: 'api' }
  const port = parsePort(String(named))
  if (port === ENVD_PORT) return { to: 'agent', sandbox: String(sandbox) }
  // A browser would cache the port's answer under the API's URL, and could then show it as a page of the dashboard's origin.
  if (!host && headers.origin && AGENT_PATH.test(url))
    throw new BerthError('permission_denied', "a web page must reach this path of a port by the port's own host name")
  return { to: 'port', sandbox: String(sandbox), port }
}
