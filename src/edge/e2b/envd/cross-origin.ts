import type { IncomingMessage, ServerResponse } from 'node:http'

/**
 * Lets a page of any origin use a signed URL or a token. That gives nothing away, as no cookie or other ambient
 * credential is ever honoured. Returns true if the request was a preflight, which is then answered.
 */
export function allowAnyOrigin({ method, headers }: IncomingMessage, response: ServerResponse): boolean {
  if (!headers.origin) return false
  response.setHeader('access-control-allow-origin', '*').setHeader('access-control-expose-headers', '*')
  if (method !== 'OPTIONS') return false
  response.writeHead(204, {
    'access-control-allow-methods': 'GET, POST',
    // A wildcard does not cover Authorization.
    'access-control-allow-headers': '*, authorization',
    'access-control-max-age': '7200',
  })
  response.end()
  return true
}
