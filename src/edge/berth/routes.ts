import { z } from 'zod'
import { type KeyScope, keyScopes } from '../../control/api-keys.ts'
import { Page } from '../e2b/fields.ts'
import { OWNER_SCOPES as owners, READER_SCOPES as readers } from '../permissions.ts'
import * as shapes from './shapes.ts'

const PREFIX = '/berth/v1'

interface Route {
  summary: string
  /** A key with any of these gets in. With none named, no key is asked for. */
  scopes: readonly KeyScope[]
  query?: z.ZodObject
  body?: z.ZodType | 'bytes'
  /** With none, the status is 204. */
  answer?: z.ZodType | 'metrics'
  status?: 201 | 202
  /** The protocol that the connection is handed to. */
  upgrade?: 'tcp' | 'websocket'
}

const operators = ['operator'] as const
const scrapers = ['metrics', 'operator'] as const

/** Berth's own routes. The server, the OpenAPI document and the client's types are all made from this table. */
export const routes = {
  'GET /health': {
    summary: 'Succeeds once a sandbox can be created',
    scopes: [],
    answer: z.object({ status: z.literal('ready') }),
  },
  'GET /openapi.json': { summary: 'This document', scopes: [], answer: z.looseObject({ openapi: z.string() }) },

  'GET /sandboxes': {
    summary: "Lists the tenant's sandboxes with their executions, newest first",
    scopes: readers,
    query: z.strictObject(Page.shape),
    answer: z.object({ sandboxes: z.array(shapes.Sandbox), nextToken: z.string().optional() }),
  },
  'GET /sandboxes/{id}': {
    summary: 'Describes a sandbox, for up to a day after it has ended',
    scopes: readers,
    answer: shapes.Sandbox,
  },
  'GET /sandboxes/{id}/execution': { summary: 'Says where a sandbox runs', scopes: readers, answer: shapes.Execution },
  'GET /sandboxes/{id}/events': { summary: "A sandbox's timeline", scopes: readers, answer: z.array(shapes.Event) },
  'POST /sandboxes/{id}/access': {
    summary: "Gives a sandbox's tokens. Unlike E2B's connect, it neither resumes the sandbox nor extends its life",
    scopes: owners,
    answer: shapes.Access,
  },
  'POST /sandboxes/{id}/move': {
    summary: 'Moves a sandbox, and answers once its new execution serves',
    scopes: owners,
    body: shapes.Move,
    answer: shapes.Execution,
  },
  'POST /sandboxes/{id}/recover': {
    summary: 'Rolls an unreachable or lost sandbox back to one of its snapshots, giving up all since then',
    scopes: owners,
    body: shapes.Recover,
    answer: shapes.Execution,
  },
  'GET /sandboxes/{id}/ports/{port}/tunnel': {
    summary: "After the 101, the connection is the port's",
    scopes: owners,
    upgrade: 'tcp',
  },
  'GET /sandboxes/{id}/process': {
    summary: 'Runs a command or a terminal. The first message carries the key, which needs the scope `sandboxes`',
    scopes: [],
    upgrade: 'websocket',
  },

  'PUT /archives/{name}': {
    summary: 'Uploads an image for a build',
    scopes: owners,
    body: 'bytes',
    answer: shapes.Uploaded,
  },
  'PUT /uploads/{hash}': {
    summary: "Uploads a build's files, with the permit that E2B's clients are given",
    scopes: [],
    query: z.object({ permit: z.string().default('') }),
    body: 'bytes',
    answer: shapes.Uploaded,
  },
  'DELETE /build-cache': { summary: "Drops the tenant's cached steps, uploads and untagged builds", scopes: owners },

  'GET /workers': { summary: 'Lists the workers', scopes: operators, answer: z.array(shapes.Worker) },
  'POST /workers/{id}/drain': {
    summary: 'Moves every sandbox off a worker, or pauses those for which there is no room, and places no more there',
    scopes: operators,
    answer: shapes.Worker,
  },
  'DELETE /workers/{id}/drain': {
    summary: 'Lets a worker take sandboxes again, as its restart also does',
    scopes: operators,
    answer: shapes.Worker,
  },
  'GET /signing-keys': { summary: 'Shows the signing keys', scopes: operators, answer: shapes.SigningKeys },
  'POST /signing-keys/rotate': {
    summary: 'Starts a rotation of the signing key',
    scopes: operators,
    answer: shapes.SigningKeys,
    status: 202,
  },
  'GET /metrics': { summary: 'Metrics of the control process that answers', scopes: scrapers, answer: 'metrics' },
  'GET /workers/{id}/metrics': { summary: "A worker's metrics", scopes: scrapers, answer: 'metrics' },

  'GET /key': { summary: "Describes the caller's own key", scopes: keyScopes, answer: shapes.Key },
  'GET /keys': {
    summary: 'Lists the keys that are not revoked, of one tenant or of all',
    scopes: operators,
    query: z.strictObject({ tenant: shapes.TenantName.optional() }),
    answer: z.array(shapes.Key),
  },
  'POST /keys': {
    summary: 'Makes a key, and the tenant if it is new. The key is shown this once',
    scopes: operators,
    body: shapes.NewKey,
    answer: shapes.Key.extend({ key: z.string() }),
    status: 201,
  },
  'DELETE /keys/{id}': { summary: 'Revokes a key', scopes: operators },
  'GET /tenant': { summary: "Describes the key's own tenant", scopes: keyScopes, answer: shapes.Tenant },
  'GET /tenants': {
    summary: 'Lists the tenants',
    scopes: operators,
    answer: z.array(shapes.Tenant.omit({ usage: true })),
  },
  'GET /tenants/{id}': { summary: 'Describes a tenant', scopes: operators, answer: shapes.Tenant },
  'PATCH /tenants/{id}/quotas': {
    summary: 'Sets the quotas that the body names. `null` lifts one',
    scopes: operators,
    body: shapes.Quotas.partial(),
    answer: shapes.Tenant,
  },
} as const satisfies Record<string, Route>

type Routes = typeof routes
/** The routes that are plain requests. */
export type RouteName = {
  [Name in keyof Routes]: Routes[Name] extends { upgrade: string } ? never : Name
}[keyof Routes]

/** A route's query or body: as a client writes it (`input`), or as its handler gets it (`output`). */
export type Part<Name extends RouteName, Key extends 'query' | 'body', Side extends 'input' | 'output'> =
  Routes[Name] extends Record<Key, infer Schema extends z.ZodType> ? Schema['_zod'][Side] : undefined

export type Answer<Name extends RouteName> = Routes[Name] extends { answer: infer Schema }
  ? Schema extends z.ZodType
    ? z.output<Schema>
    : string
  : // biome-ignore lint/suspicious/noConfusingVoidType: a handler with no answer returns nothing
    void

export const routeList = Object.entries<Route>(routes).map(([name, route]) => {
  const [method = '', path = ''] = name.split(' ')
  return { ...route, name, method, path: PREFIX + path }
})
