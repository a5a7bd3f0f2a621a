import { Hono } from 'hono'
import { readLog } from '../../builds/build-log.ts'
import type { Builds } from '../../builds/builds.ts'
import type { Build } from '../../builds/catalogue.ts'
import { sized } from '../../builds/creation.ts'
import { parse } from '../../common/parse.ts'
import type { ControlPlane } from '../../control/control-plane.ts'
import {
  BASE_TEMPLATE,
  type Entry,
  splitReference,
  type TemplateSpec,
  templateNotFound,
} from '../../control/templates.ts'
import { type ApiContext, type ApiEnv, bodyOf, queryOf } from '../api.ts'
import { owners, readers } from '../permissions.ts'
import * as requests from './template-requests.ts'
import { ENVD_VERSION } from './views.ts'

/** The server's own have a size, and no builds. */
function summary({ id, alias = id, isPublic, createdAt, ...own }: Entry & Partial<TemplateSpec>, all: Build[]) {
  const build = all.find(({ isDefault }) => isDefault) ?? all[0]
  const { resources } = build ?? own
  return {
    templateID: id,
    aliases: [alias],
    names: [alias],
    public: isPublic,
    buildID: build?.id ?? id,
    buildStatus: build?.status ?? (isPublic ? 'ready' : 'error'),
    buildCount: all.length,
    cpuCount: resources?.cpus ?? 0,
    memoryMB: resources?.memoryMiB ?? 0,
    diskSizeMB: resources?.diskMiB ?? 0,
    envdVersion: ENVD_VERSION,
    createdAt: new Date(createdAt),
    updatedAt: new Date(all[0]?.createdAt ?? createdAt),
    // Berth keeps none of these, and clients need them to be there.
    createdBy: null,
    lastSpawnedAt: null,
    spawnCount: 0,
  }
}

/** E2B's routes for templates. `origin` is where clients reach this server. */
export function templatesApi(control: ControlPlane, builds: Builds, origin: () => string) {
  const { templates, db } = control
  const buildOf = (c: ApiContext) =>
    builds.catalogue.build(c.var.key.tenant, c.req.param('id') ?? '', c.req.param('build') ?? '')
  const templateOf = (c: ApiContext) => builds.catalogue.own(c.var.key.tenant, c.req.param('id') ?? '')

  async function register(c: ApiContext) {
    const [{ tenant }, { name, tags, size }] = [c.var.key, await bodyOf(c, requests.NewTemplate)]
    const usual = (await templates.get(tenant, BASE_TEMPLATE)).resources
    const wanted = {
      cpus: size.cpuCount,
      memoryMiB: size.memoryMB,
      diskMiB: Math.max(usual.diskMiB, size.minFreeDiskMb ?? 0),
    }
    const resources = sized(usual, wanted, builds.parts.maxResources)
    const { template, id } = await builds.catalogue.register(tenant, name, { tags, resources })
    return c.json({ templateID: template, buildID: id, aliases: [name], names: [name], public: false, tags }, 202)
  }

  async function status(c: ApiContext) {
    const [{ id, template, status, failure }, { logsOffset, limit }] = [
      await buildOf(c),
      queryOf(c, requests.BuildStatus),
    ]
    const entries = await readLog(db, id, logsOffset, limit)
    const logEntries = entries.map(({ at, ...entry }) => ({ timestamp: new Date(at), ...entry }))
    return c.json({ templateID: template, buildID: id, status, logs: [], logEntries, reason: failure ?? undefined })
  }

  async function list(c: ApiContext) {
    const entries = await templates.list(c.var.key.tenant)
    const all = Map.groupBy(await builds.catalogue.builds(entries.map(({ id }) => id)), (build) => build.template)
    return c.json(entries.map((entry) => summary(entry, all.get(entry.id) ?? [])))
  }

  return new Hono<ApiEnv>()
    .post('/v3/templates', owners, register)
    .get('/templates/aliases/:alias', readers, async (c) => {
      const [{ tenant }, reference] = [c.var.key, c.req.param('alias')]
      const hasTag = splitReference(reference)[1] !== undefined
      const entry = await (hasTag ? templates.find(tenant, reference) : templates.entry(tenant, reference))
      if (!entry) throw templateNotFound(reference)
      return c.json({ templateID: entry.id, public: entry.isPublic })
    })
    .get('/templates/:id/files/:hash', owners, async (c) => {
      await templateOf(c)
      const hash = parse(requests.FilesHash, c.req.param('hash'), 'hash')
      const present = Boolean(await builds.uploads.find(c.var.key.tenant, hash))
      return c.json(
        { present, url: `${origin()}/berth/v1/uploads/${hash}?permit=${builds.uploads.permit(c.var.key, hash)}` },
        201,
      )
    })
    .post('/v2/templates/:id/builds/:build', owners, async (c) => {
      await builds.start(c.var.key, await buildOf(c), await bodyOf(c, requests.StartBuild))
      return c.body(null, 202)
    })
    .get('/templates/:id/builds/:build/status', readers, status)
    .get('/templates', readers, list)
    .get('/templates/:id/tags', readers, async (c) => {
      const tags = await builds.catalogue.tags((await templateOf(c)).id)
      return c.json(
        tags.map(({ tag, build, created_at }) => ({ tag, buildID: build, createdAt: new Date(created_at) })),
      )
    })
    .post('/templates/tags', owners, async (c) => {
      const { target, tags } = await bodyOf(c, requests.AssignTags)
      return c.json({ buildID: await builds.catalogue.assignTags(c.var.key.tenant, target, tags), tags }, 201)
    })
    .delete('/templates/tags', owners, async (c) => {
      const { name, tags } = await bodyOf(c, requests.RemoveTags)
      await builds.catalogue.removeTags(c.var.key.tenant, name, tags)
      return c.body(null, 204)
    })
    .delete('/templates/:id', owners, async (c) => {
      await templates.remove(c.var.key.tenant, c.req.param('id'))
      return c.body(null, 204)
    })
}
