import { every, sleep } from '../common/clock.ts'
import { BerthError, messageOf } from '../common/errors.ts'
import { limits, MINUTE, SECOND } from '../common/limits.ts'
import type { ApiKey } from '../control/api-keys.ts'
import { startChore } from '../control/chores.ts'
import { BASE_TEMPLATE, DEFAULT_TAG, type Template } from '../control/templates.ts'
import type { SandboxId } from '../identity/execution.ts'
import { CODE_INTERPRETER } from '../wire/guest-layout.ts'
import { BuildLog } from './build-log.ts'
import { Catalogue, type Terms } from './catalogue.ts'
import { codeInterpreter } from './code-interpreter.ts'
import { forgetOldLayers, Layers } from './layers.ts'
import type { BuildParts } from './parts.ts'
import { Pipeline } from './pipeline.ts'
import type { Recipe } from './recipe.ts'
import { Uploads } from './uploads.ts'
import { Workshop } from './workshop.ts'

const FLUSH_EVERY = 200
const LOOK_FOR_ORPHANS = 2 * SECOND
const STOPPED = 'the server stopped during the build; build again, and the finished steps come from the cache'

type Build = Terms & { id: string; template: string }

/** Runs template builds. One lives in the replica that started it, and its finished steps outlive that. */
export class Builds {
  readonly catalogue: Catalogue
  readonly uploads: Uploads
  readonly #running = new Set<string>()
  readonly #workshops = new Set<Workshop>()
  readonly #firstUses = new Map<string, Promise<void>>()

  constructor(readonly parts: BuildParts) {
    this.catalogue = new Catalogue(parts)
    this.uploads = new Uploads(parts)
  }

  startChores(): void {
    const { parts } = this
    startChore(parts, 'end abandoned builds', LOOK_FOR_ORPHANS, () => this.#endOrphans())
    startChore(parts, 'remove unused images and uploads', parts.sweepMs, async () => {
      await Promise.all([this.catalogue.forgetOld(), forgetOldLayers(parts)])
      await parts.control.snapshots.sweepImages()
      await this.uploads.sweep()
    })
  }

  /** Returns once it has begun. How it ends is in the catalogue. */
  async start(key: ApiKey, build: Build, recipe: Recipe): Promise<void> {
    const mine = !this.#running.has(build.id)
    this.#running.add(build.id)
    try {
      await this.catalogue.begin(build.id, this.parts.control.ledger.owner)
    } catch (error) {
      if (mine) this.#running.delete(build.id)
      throw error
    }
    this.#run(key, build, recipe)
      .catch((error) => this.parts.log.warn({ build: build.id, reason: messageOf(error) }, 'a build was abandoned'))
      .finally(() => this.#running.delete(build.id))
  }

  /** A tenant gets the code interpreter by asking for it: its first use waits for a build of its own. */
  async template(key: ApiKey, reference: string): Promise<Template> {
    const { templates } = this.parts.control
    if (reference !== CODE_INTERPRETER) return templates.get(key.tenant, reference)
    const built = await templates.find(key.tenant, reference)
    if (built) return built
    await this.#firstUses.getOrInsertComputed(key.tenant, () =>
      this.#buildInterpreter(key).finally(() => this.#firstUses.delete(key.tenant)),
    )
    return templates.get(key.tenant, reference)
  }

  async abandonAll(): Promise<void> {
    await Promise.all([...this.#workshops].map((workshop) => workshop.abandon()))
  }

  clearCache(tenant: string): Promise<void> {
    return new Layers(this.parts, tenant).clear()
  }

  async #buildInterpreter(key: ApiKey): Promise<void> {
    const { control, clock, log } = this.parts
    const terms = { tags: [DEFAULT_TAG], resources: (await control.templates.get(key.tenant, BASE_TEMPLATE)).resources }
    const { template, build } = await this.catalogue.register(key.tenant, CODE_INTERPRETER, terms)
    log.info({ tenant: key.tenant, build }, `building ${CODE_INTERPRETER}, once for this tenant`)
    await this.start(key, { ...terms, id: build, template }, codeInterpreter(this.parts))
    while (this.#running.has(build)) await sleep(clock, FLUSH_EVERY)
    const { failure } = await this.catalogue.build(key.tenant, template, build)
    if (failure) throw new BerthError('wrong_state', `${CODE_INTERPRETER} could not be built: ${failure.message}`)
  }

  async #run(key: ApiKey, build: Build, recipe: Recipe): Promise<void> {
    const { parts, catalogue, uploads } = this
    const { tenant } = key
    const log = new BuildLog(parts, build.id)
    const workshop = new Workshop(parts, { key, template: build.template, build: build.id }, log.output)
    this.#workshops.add(workshop)
    const stopFlushing = every(parts.clock, FLUSH_EVERY, () => log.flush())
    try {
      const template = (reference: string) => this.template(key, reference)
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
      this.#workshops.delete(workshop)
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
