import { ARCHIVE } from '../../builds/pipeline.ts'
import { parse } from '../../common/parse.ts'
import type { ApiContext } from '../api.ts'
import { Name } from '../e2b/requests.ts'
import type { EdgeParts } from '../edge.ts'
import { bodyChunks } from '../request-body.ts'
import type { Handlers } from './serve.ts'

export function buildHandlers({ builds }: EdgeParts) {
  async function receive(c: ApiContext, tenant: string, name: string) {
    const announced = Number(c.req.header('content-length') ?? 0)
    const { size, digest } = await builds.uploads.put(tenant, name, bodyChunks(c.env.incoming), announced)
    return { size, sha256: digest }
  }

  return {
    'PUT /archives/{name}': (c) => receive(c, c.var.key.tenant, ARCHIVE + parse(Name, c.req.param('name'), 'name')),
    'PUT /uploads/{hash}': async (c, { query }) => {
      const hash = c.req.param('hash') ?? ''
      return receive(c, await builds.uploads.tenantOf(query.permit, hash), hash)
    },
    'DELETE /build-cache': (c) => builds.clearCache(c.var.key.tenant),
  } satisfies Partial<Handlers>
}
