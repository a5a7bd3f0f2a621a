import type { Server } from './server.ts'

/** Makes a key, and its tenant if that is new. */
export async function newKey(server: Server, tenant: string, terms: object = {}): Promise<{ id: string; key: string }> {
  const { status, body } = await server.api('POST', '/berth/v1/keys', { tenant, ...terms })
  if (status !== 201) throw new Error(body.message)
  return body
}

export const setQuotas = (server: Server, tenant: string, quotas: object) =>
  server.api('PATCH', `/berth/v1/tenants/${tenant}/quotas`, quotas)

/** The bytes of a request for an upgrade to tcp. */
export const upgradeRequest = (path: string, headers: Record<string, string>) =>
  [
    `GET ${path} HTTP/1.1`,
    ...Object.entries({ host: 'localhost', connection: 'upgrade', upgrade: 'tcp', ...headers }).map((pair) =>
      pair.join(': '),
    ),
    '\r\n',
  ].join('\r\n')
