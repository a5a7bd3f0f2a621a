import { Hono } from 'hono'
import { z } from 'zod'
import type { SecretInfo, Vault } from '../../control/vault.ts'
import { type ApiEnv, bodyOf, queryOf } from '../api.ts'
import { needs } from '../permissions.ts'
import { cursorOf, Metadata, optional, Page, pageOf } from './fields.ts'
import { HeaderValue } from './network-options.ts'

const Update = z.strictObject({ value: HeaderValue, metadata: optional(Metadata) })
const NewSecret = Update.extend({
  name: z
    .string()
    .regex(
      /^(?!sec_)[\w.-]{1,128}$/i,
      'use up to 128 letters, digits, dots, hyphens and underscores, and no sec_ first',
    ),
})

const listers = needs('read', 'secrets')
const keepers = needs('secrets')

const secretView = ({ id, name, version, metadata, createdAt, updatedAt }: SecretInfo) => ({
  secretID: id,
  name,
  currentVersion: version,
  metadata,
  createdAt: new Date(createdAt),
  updatedAt: new Date(updatedAt),
})

/** E2B's `/secrets`. A value can be written, and never read back. */
export const secretsApi = (vault: Vault) =>
  new Hono<ApiEnv>()
    .post('/', keepers, async (c) => {
      const { name, value, metadata = {} } = await bodyOf(c, NewSecret)
      return c.json(secretView(await vault.create(c.var.key.tenant, name, value, metadata)), 201)
    })
    .get('/', listers, async (c) => {
      const { limit, nextToken } = queryOf(c, Page)
      const found = await vault.list(c.var.key.tenant, limit + 1, nextToken)
      return c.json(pageOf(c, found, limit, ({ createdAt, id }) => cursorOf(createdAt, id)).map(secretView))
    })
    .get('/:id', listers, async (c) => c.json(secretView(await vault.get(c.var.key.tenant, c.req.param('id')))))
    .post('/:id', keepers, async (c) => {
      const { value, metadata } = await bodyOf(c, Update)
      return c.json(secretView(await vault.update(c.var.key.tenant, c.req.param('id'), value, metadata)))
    })
    .delete('/:id', keepers, async (c) => {
      await vault.remove(c.var.key.tenant, c.req.param('id'))
      return c.body(null, 204)
    })
