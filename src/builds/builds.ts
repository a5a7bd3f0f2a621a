import { every } from '../common/clock.ts'
import { messageOf } from '../common/errors.ts'
import { limits, MINUTE, SECOND } from '../common/limits.ts'
import type { ApiKey } from '../control/api-keys.ts'
import { startChore } from '../control/chores.ts'
import type { Template } from '../control/templates.ts'
import type { SandboxId } from '../identity/execution.ts'
import { CODE_INTERPRETER } from '../wire/guest-layout.ts'
import { forgetUnusedProducts } from './allowance.ts'
import { BuildLog } from './build-log.ts'
import { type Build, Catalogue, startedBefore } from './catalogue.ts'
import { codeInterpreter } from './code-interpreter.ts'
import { forgetOldLayers, Layers } from './layers.ts'
import { OnDemand } from './on-demand.ts'
import type { BuildParts } from './parts.ts'
import { Pipeline } from './pipeline.ts'
import type { Recipe } from './recipe.ts'
import { Uploads } from './uploads.ts'
import { Workshop } from './workshop.ts'

const FLUSH_EVERY = 200
const LOOK_FOR_ORPHANS = 2 * SECOND
const STOPPED = 'the server stopped during the build; build again, and the finished steps come from the cache'

/** Runs template builds. One lives in the replica that started it, and its finished steps outlive that. */
export class Builds {
  readonly catalogue: Catalogue
  readonly uploads: Uploads
  readonly #running = new Map<string, { workshop: Workshop; ended: Promise<void> }>()
  readonly #interpreter: OnDemand

  constructor(readonly parts: BuildParts) {
    this.catalogue = new Catalogue(parts)
    this.uploads = new Uploads(parts)
    this.#interpreter = new OnDemand(this, CODE_INTERPRETER, codeInterpreter(parts))
  }

  startChores(): void {
    const { parts } = this
    startChore(parts, 'end abandoned builds', LOOK_FOR_ORPHANS, () => this.#endOrphans())
    startChore(parts, 'remove unused images and uploads', parts.sweepMs, async () => {
      await Promise.all([this.catalogue.forgetOld(), forgetOldLayers(parts)])
      await forgetUnusedProducts(parts.control.db)
      await parts.control.snapshots.sweepImages()
      await this.uploads.sweep()
    })
  }

  /** Returns once it has begun. How it ends is in the catalogue. */
  async start(key: ApiKey, build: Build, recipe: Recipe): Promise<void> {
    const { parts } = this
    if (this.#running.has(build.id)) throw startedBefore(build.id)
    const log = new BuildLog(parts, build.id)
    const workshop = new Workshop(parts, { key, template: build.template, build: build.id }, log.output)
    const begun = this.catalogue.begin(build.id, parts.control.ledger.owner)
    const ended = begun
      .then(() => this.#run(key, build, recipe, workshop, log))
      .catch((error) => parts.log.warn({ build: build.id, reason: messageOf(error) }, 'a build was abandoned'))
      .finally(() => this.#running.delete(build.id))
    this.#running.set(build.id, { workshop, ended })
    await begun
  }

  /** Undefined unless it is running in this replica. */
  ended(build: string): Promise<void> | undefined {
    return this.#running.get(build)?.ended
  }

  /** A tenant gets the code interpreter by asking for it. */
  template(key: ApiKey, reference: string, patience: number): Promise<Template> {
    if (reference === CODE_INTERPRETER) return this.#interpreter.get(key, patience)
    return this.parts.control.templates.get(key.tenant, reference)
  }

  async abandonAll(): Promise<void> {
    await Promise.all(this.#running.values().map(({ workshop }) => workshop.abandon()))
  }

  /** Drops all that no tag names. */
  async clearCache(tenant: string): Promise<void> {
    await new Layers(this.parts, tenant).clear()
    await this.uploads.discardAll(tenant)
    await this.catalogue.forgetUntagged(tenant)
  }

  async #run(key: ApiKey, build: Build, recipe: Recipe, workshop: Workshop, log: BuildLog): Promise<void> {
    const { parts, catalogue, uploads } = this
    const { tenant } = key
    const stopFlushing = every(parts.clock, FLUSH_EVERY, () => log.flush())
    try {
      const template = (reference: string) => this.template(key, reference, limits.buildTime)
      const pipeline = new Pipeline(parts, { tenant, resources: build.resources, template, uploads, workshop, log })
      const spec = await pipeline.run(recipe).finally(() => workshop.close())
      await log.flush()
      await catalogue.succeed(tenant, build, spec)
    } catch (error) {
      const isLate = parts.clock.now() >= workshop.deadline
      const why = isLate ? `the build took over ${limits.buildTime / MINUTE} minutes` : messageOf(error)
      const message = workshop.isAbandoned ? STOPPED : /^\d/.test(log.step) ? `step ${log.step}: ${why}` : why
      log.note(message.split('\n', 1).join(), 'error')
      await log.flush()
      await catalogue.fail(build.id, { message, step: log.step })
    } finally {
      stopFlushing()
    }
  }

  async #endOrphans(): Promise<void> {
    const { control, replicas } = this.parts
    const underWay = control.db.selectFrom('builds').select(['id', 'owner', 'sandbox']).where('status', '=', 'building')
    for (const { id, owner, sandbox } of await underWay.execute()) {
      if (owner === control.ledger.owner ? this.#running.has(id) : await replicas.isAlive(owner ?? '')) continue
      if (sandbox) await control.lifecycle.kill(sandbox as SandboxId).catch(() => {})
      await this.catalogue.fail(id, { message: STOPPED, step: 'base' })
    }
  }
}
