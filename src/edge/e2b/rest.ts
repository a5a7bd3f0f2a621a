import { Hono } from 'hono'
import { createFrom, restartIfBooted, sized } from '../../builds/creation.ts'
import { BerthError, hasCode } from '../../common/errors.ts'
import { limits, SECOND } from '../../common/limits.ts'
import { parse } from '../../common/parse.ts'
import { listSandboxes, makeupOf, type Sandbox, type SandboxSpec } from '../../control/store/sandboxes.ts'
import { splitReference } from '../../control/templates.ts'
import { type ApiContext, type ApiEnv, bodyOf, notBuilt, ownSandbox, queryOf } from '../api.ts'
import type { EdgeParts } from '../edge.ts'
import { anyKey, owners, readers } from '../permissions.ts'
import { noteOn } from '../request-log.ts'
import { errorBody } from '../responses.ts'
import { cursorOf, pageOf } from './fields.ts'
import { egressSettings, NetworkUpdate, networkView, portSettings } from './network-options.ts'
import * as requests from './requests.ts'
import { secretsApi } from './secrets.ts'
import { templatesApi } from './templates.ts'
import { connectionView, metricView, phasesOf, sandboxView, snapshotView } from './views.ts'

const MAX_IDEMPOTENCY_KEY = 256

const unbuilt: [feature: string, ...paths: string[]][] = [
  ['volumes', '/volumes/*'],
  ['refreshes; set the timeout instead', '/sandboxes/:id/refreshes'],
  ['paused retention', '/sandboxes/:id/paused-retention'],
  ["E2B's sandbox logs; see /berth/v1/sandboxes/{id}/events", '/sandboxes/:id/logs', '/v2/sandboxes/:id/logs'],
  ['this call on templates', '/templates/*', '/v2/templates/*', '/v3/templates/*', '/default-templates'],
  ["E2B's teams; Berth has tenants", '/teams/*', '/unstable/teams/*'],
  ["E2B's sandbox records; see /berth/v1/sandboxes/{id}/events", '/unstable/sandboxes/*'],
]

/** E2B's REST API. */
export function e2bApi({ control, builds, domain, origin }: EdgeParts) {
  const { db, lifecycle, templates, snapshots, authority, fleet, networks, vault } = control

  async function connection(c: ApiContext, sandbox: Sandbox) {
    await restartIfBooted(builds.parts, c.var.key, sandbox)
    return {
      ...connectionView(sandbox, domain(), await authority.issueToken(sandbox.id, c.var.key.id)),
      trafficAccessToken: authority.trafficToken(sandbox, c.var.key.id),
    }
  }

  async function info(c: ApiContext) {
    const sandbox = await ownSandbox(c, control)
    const ports = { ...sandbox.spec.ports, isPrivate: authority.hasPrivatePorts(sandbox) }
    const egress = networks.settingsOf(sandbox)
    // A rule's headers can be credentials, which a key that only reads must not get.
    const rules = c.var.key.scopes.includes('sandboxes') ? egress.rules : {}
    return c.json({ ...sandboxView(sandbox, domain()), ...networkView({ ...egress, rules }, ports) })
  }

  async function create(c: ApiContext) {
    const body = await bodyOf(c, requests.NewSandbox)
    const idempotencyKey = c.req.header('idempotency-key')
    if ((idempotencyKey?.length ?? 0) > MAX_IDEMPOTENCY_KEY) {
      throw new BerthError('invalid_argument', `the Idempotency-Key is over ${MAX_IDEMPOTENCY_KEY} characters`)
    }
    const onTimeout = body.autoPause ? (body.autoPauseMemory ? 'pause' : 'pause-disk') : 'kill'
    const autoResume = body.autoResume?.enabled ?? false
    if (autoResume && onTimeout === 'pause-disk') {
      throw new BerthError('invalid_argument', 'autoResume cannot be combined with a pause that drops memory')
    }
    const { tenant } = c.var.key
    const template = await builds.template(c.var.key, body.templateID, limits.firstUse)
    // A first use takes long, and nobody would know of a sandbox made for a client that has given up.
    if (c.req.raw.signal.aborted) throw new BerthError('unavailable', 'the client has gone')
    const size = { cpus: body.cpuCount, memoryMiB: body.memoryMB, diskMiB: body.diskSizeMB }
    const metadata = body.metadata ?? {}
    const spec: SandboxSpec = {
      ...makeupOf(template),
      alias: template.alias,
      resources: sized(template.resources, size, builds.parts.maxResources),
      env: { ...template.env, ...body.envVars },
      metadata,
      onTimeout,
      autoResume,
      ports: portSettings(body.network ?? {}),
      sealedEgress: await networks.seal(
        tenant,
        egressSettings({ ...body.network, allow_internet_access: body.allow_internet_access }),
      ),
    }
    const request = {
      tenant,
      template: template.id,
      spec,
      lifeMs: body.timeout,
      idempotencyKey,
      isFromTemplate: template.kind !== 'snapshot',
    }
    const sandbox = await createFrom(builds.parts, c.var.key, template, request)
    noteOn(c.env.incoming).sandbox = sandbox.id
    return c.json(await connection(c, sandbox), 201)
  }

  async function connect(c: ApiContext) {
    const [{ id }, { timeout, memory }] = [await ownSandbox(c, control), await bodyOf(c, requests.Connect)]
    const sandbox = await lifecycle.connect(id, timeout, { reboot: !memory })
    return c.json(await connection(c, sandbox), sandbox.wasPaused ? 201 : 200)
  }

  async function list(c: ApiContext, defaultStates: string[]) {
    const state = c.req.queries('state')?.flatMap((value) => value.split(',')) ?? defaultStates
    const { limit, nextToken, ...query } = parse(requests.ListSandboxes, { ...c.req.query(), state }, 'query')
    const { tenant } = c.var.key
    const template =
      query.template && ((await templates.entry(tenant, splitReference(query.template)[0]))?.id ?? query.template)
    const phases = query.state.flatMap((name) => phasesOf[name])
    const found = await listSandboxes(db, tenant, { ...query, template, phases, after: nextToken, limit: limit + 1 })
    const page = pageOf(c, found, limit, ({ startedAt, id }) => cursorOf(startedAt, id))
    return c.json(page.map((sandbox) => sandboxView(sandbox, domain())))
  }

  async function metrics(c: ApiContext) {
    const [{ id, spec, state }, { start, end }] = [await ownSandbox(c, control), queryOf(c, requests.MetricsRange)]
    if (state.phase.name !== 'running') return c.json([])
    const worker = await fleet.call(await fleet.get(state.placement.worker))
    const samples = await worker.samples({ sandbox: id, generation: state.generation }).catch((error) => {
      if (hasCode(error, 'wrong_state')) return []
      throw error
    })
    const inRange = samples.filter(({ at }) => at >= start * SECOND && at < (end + 1) * SECOND)
    return c.json(inRange.map((sample) => metricView(sample, spec.resources)))
  }

  const api = new Hono<ApiEnv>()
    .on('POST', ['/sandboxes', '/v2/sandboxes'], owners, create)
    .on('POST', ['/sandboxes/:id/connect', '/v2/sandboxes/:id/connect', '/sandboxes/:id/resume'], owners, connect)
    .get('/sandboxes', readers, (c) => list(c, ['running']))
    .get('/v2/sandboxes', readers, (c) => list(c, ['running', 'paused']))
    .get('/sandboxes/metrics', readers, () => Promise.reject(notBuilt('metrics of several sandboxes in one call')))
    .get('/sandboxes/:id', readers, info)
    .put('/sandboxes/:id/network', owners, async (c) => {
      const { id, tenant } = await ownSandbox(c, control)
      await lifecycle.setEgress(id, await networks.seal(tenant, egressSettings(await bodyOf(c, NetworkUpdate))))
      return c.body(null, 204)
    })
    .route('/secrets', secretsApi(vault))
    .get('/sandboxes/:id/metrics', readers, metrics)
    .delete('/sandboxes/:id', owners, async (c) => {
      await lifecycle.kill((await ownSandbox(c, control, { evenPulling: true })).id)
      return c.body(null, 204)
    })
    .post('/sandboxes/:id/timeout', owners, async (c) => {
      await lifecycle.setLife((await ownSandbox(c, control)).id, (await bodyOf(c, requests.SetTimeout)).timeout)
      return c.body(null, 204)
    })
    .post('/sandboxes/:id/pause', owners, async (c) => {
      await lifecycle.pause((await ownSandbox(c, control)).id, await bodyOf(c, requests.Pause))
      return c.body(null, 204)
    })
    .post('/sandboxes/:id/fork', owners, async (c) => {
      const [{ id }, { count, timeout }] = [await ownSandbox(c, control), await bodyOf(c, requests.Fork)]
      const forks = await snapshots.fork(id, count, timeout)
      // With no copy made for lack of room, the call as a whole can be tried again.
      if (forks.every((fork) => hasCode(fork, 'unavailable', 'quota_exceeded'))) throw forks[0]
      const results = forks.map(async (fork) =>
        fork instanceof BerthError ? { error: errorBody(fork) } : { sandbox: await connection(c, fork) },
      )
      return c.json(await Promise.all(results), 201)
    })
    .post('/sandboxes/:id/snapshots', owners, async (c) => {
      const { id, tenant } = await ownSandbox(c, control)
      return c.json(snapshotView(await snapshots.create(tenant, id, await bodyOf(c, requests.NewSnapshot))), 201)
    })
    .get('/snapshots', readers, async (c) => {
      const { sandboxID, name, limit, nextToken } = queryOf(c, requests.ListSnapshots)
      const filter = { source: sandboxID, alias: name, after: nextToken, limit: limit + 1 }
      const found = await templates.listSnapshots(c.var.key.tenant, filter)
      return c.json(pageOf(c, found, limit, ({ createdAt, id }) => cursorOf(createdAt, id)).map(snapshotView))
    })
    .route('/', templatesApi(control, builds, origin))

  for (const [feature, ...paths] of unbuilt)
    for (const path of paths) api.all(path, anyKey, () => Promise.reject(notBuilt(feature)))
  return api
}
