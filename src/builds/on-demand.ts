import { within } from '../common/clock.ts'
import { BerthError, messageOf } from '../common/errors.ts'
import { HOUR } from '../common/limits.ts'
import type { ApiKey } from '../control/api-keys.ts'
import { BASE_TEMPLATE, DEFAULT_TAG, type Template } from '../control/templates.ts'
import { currentStep } from './build-log.ts'
import type { Builds } from './builds.ts'
import type { Build } from './catalogue.ts'
import { keyOf } from './layers.ts'
import type { Recipe } from './recipe.ts'

const RETRY_UPGRADE_AFTER = HOUR

/** A template of Berth's own recipe. It is built for a tenant that asks for it, and again once the recipe has changed. */
export class OnDemand {
  /** By tenant, so that calls that come together start one build. */
  readonly #looks = new Map<string, Promise<Build | undefined>>()

  constructor(
    private readonly builds: Builds,
    private readonly name: string,
    private readonly recipe: Recipe,
  ) {}

  /** An old build serves while its successor is made. With none, this waits for up to `patience`. */
  async get(key: ApiKey, patience: number): Promise<Template> {
    const { control, clock, log } = this.builds.parts
    const { tenant } = key
    const look = () =>
      this.#looks.getOrInsertComputed(tenant, () => this.#buildIfDue(key).finally(() => this.#looks.delete(tenant)))
    const built = await control.templates.find(tenant, this.name)
    if (built) {
      await look().catch((error) => log.warn({ tenant, reason: messageOf(error) }, `cannot rebuild ${this.name}`))
      return built
    }
    const build = await look()
    if (build) {
      const ended = this.builds.ended(build.id)
      if (ended) await within(clock, patience, ended, () => new Error('still building')).catch(() => {})
      await this.#requireReady(await this.builds.catalogue.build(tenant, build.template, build.id))
    }
    return control.templates.get(tenant, this.name)
  }

  /** Returns the build that is under way, if one is. A tenant's own template of that name is left alone. */
  async #buildIfDue(key: ApiKey): Promise<Build | undefined> {
    const { catalogue, parts } = this.builds
    const { templates } = parts.control
    const entry = await templates.entry(key.tenant, this.name)
    if (entry && entry.kind !== 'named') return undefined
    const all = await catalogue.builds(entry ? [entry.id] : [])
    const underWay = all.find(({ status, edition }) => status === 'building' && edition)
    if (underWay) return underWay

    const { image, resources } = await templates.get(key.tenant, BASE_TEMPLATE)
    const edition = keyOf(this.recipe, image, resources)
    const serving = all.find(({ isDefault }) => isDefault)
    const wasJustTried = all.some(
      (build) =>
        build.edition === edition && build.createdAt > parts.clock.now() - RETRY_UPGRADE_AFTER && build.failure,
    )
    if (serving && (!serving.edition || serving.edition === edition || wasJustTried)) return undefined

    const build = await catalogue.register(key.tenant, this.name, { tags: [DEFAULT_TAG], resources, edition })
    parts.log.info({ tenant: key.tenant, build: build.id }, `building ${this.name} for this tenant`)
    await this.builds.start(key, build, this.recipe)
    return build
  }

  async #requireReady({ id, status, failure }: Build): Promise<void> {
    const { name } = this
    if (failure) throw new BerthError('wrong_state', `${name} could not be built: ${failure.message}`)
    if (status === 'ready') return
    const [step, steps] = [await currentStep(this.builds.parts.control.db, id), this.recipe.steps.length]
    const progress =
      step === 'finalize'
        ? `its ${steps} steps are done, and it is being packed and started`
        : `it is at step ${Number(step) || 1} of ${steps}`
    throw new BerthError(
      'being_built',
      `${name} is being built for its first use; ${progress}. Try again shortly. ` +
        `\`berth templates logs ${name}\` follows the build, and \`berth templates prepare ${name}\` makes it ahead of time`,
    )
  }
}
