import { z } from 'zod'
import { BerthError } from '../common/errors.ts'
import { parse, parseJson } from '../common/parse.ts'
import { makeupOf, type Start } from '../control/store/sandboxes.ts'
import { BASE_TEMPLATE, type Template, type TemplateSpec } from '../control/templates.ts'
import type { Resources, SnapshotRef } from '../wire/cluster-calls.ts'
import type { BuildLog } from './build-log.ts'
import { keyOf, type Layer, Layers, type Product } from './layers.ts'
import { type BuildParts, storeOf } from './parts.ts'
import {
  absolute,
  accountAndGroup,
  type Context,
  contextAfter,
  contextOf,
  describe,
  type Origin,
  ownerOf,
  type Recipe,
  type Step,
  userOf,
} from './recipe.ts'
import { planPull } from './registries.ts'
import type { Shell } from './shell.ts'
import type { Uploads } from './uploads.ts'
import type { Bench, Workshop } from './workshop.ts'

/** How `fromImage` names an archive that was uploaded. */
export const ARCHIVE = 'archive:'

const ImageConfig = z.object({
  config: z.object({ Env: z.array(z.string().regex(/^[^=\0]+=[^\0]*$/)).nullish() }).nullish(),
  architecture: z.literal('amd64', 'the image is not for amd64'),
})

interface Job {
  tenant: string
  resources: Resources
  template(reference: string): Promise<Template>
  uploads: Uploads
  workshop: Workshop
  log: BuildLog
}

/** Takes a recipe from its origin to a template, and makes only what the cache lacks. */
export class Pipeline {
  readonly #layers: Layers
  readonly #roomy: Resources
  #isForced = false

  constructor(
    private readonly parts: BuildParts,
    private readonly job: Job,
  ) {
    this.#layers = new Layers(parts, job.tenant)
    this.#roomy = { ...job.resources, diskMiB: parts.maxResources.diskMiB }
  }

  async run({ origin, steps, start, guardedPorts, force = false }: Recipe): Promise<TemplateSpec> {
    const { log, resources } = this.job
    this.#isForced = force
    let layer = 'template' in origin ? await this.#fromTemplate(origin.template) : await this.#fromImage(origin)
    const inherited = layer.spec.start
    for (const [index, { force, ...step }] of steps.entries()) {
      log.step = String(index + 1)
      this.#isForced ||= Boolean(force)
      layer = await this.#step(layer, step, `[${index + 1}/${steps.length}] ${describe(step)}`)
    }
    log.step = 'finalize'
    if (layer.spec.snapshot) layer = await this.#pack(layer)
    guardedPorts ??= layer.spec.guardedPorts
    const spec = { ...makeupOf(layer.spec), resources, guardedPorts, start: undefined }
    const { user, workdir } = contextOf(spec)
    const place = start?.command || !inherited ? { user: start?.user ?? user, workdir } : inherited
    const chosen = start ? { ...place, command: start.command ?? inherited?.command, ready: start.ready } : inherited
    return chosen ? (await this.#start({ ...layer, spec }, chosen)).spec : spec
  }

  async #fromTemplate(reference: string): Promise<Layer> {
    const template = await this.job.template(reference)
    this.job.log.announce(`FROM TEMPLATE ${reference}`)
    const spec = { ...makeupOf(template), snapshot: template.kind === 'snapshot' ? template.snapshot : undefined }
    return { key: keyOf(spec.image, spec.env, spec.defaults, spec.guardedPorts, spec.snapshot?.id), spec }
  }

  async #fromImage(origin: Extract<Origin, { image: string }>): Promise<Layer> {
    const [{ control, localRegistry }, { image }] = [this.parts, origin]
    const base = await control.templates.get(this.job.tenant, BASE_TEMPLATE)
    const archive = image.startsWith(ARCHIVE) ? await this.#upload(image) : undefined
    const pulled = await this.#cached(`FROM ${image}`, [base.image, archive?.digest ?? image], async (keep) => {
      const { args, hostPort } = archive ? { args: [''], hostPort: undefined } : planPull(origin, localRegistry)
      const bench = await this.job.workshop.open(base, { ...base.resources, diskMiB: this.#roomy.diskMiB }, hostPort)
      if (archive) await bench.shell.receiveUpload(this.job.uploads.read(archive))
      const printed = await bench.shell.script('pull', ...args)
      const what = "the image's configuration"
      const variables = parse(ImageConfig, parseJson(Buffer.from(printed), what), what).config?.Env ?? []
      const env = Object.fromEntries(variables.map((pair) => pair.split(/=(.*)/s, 2)))
      return this.#capture(bench, { ...makeupOf(base), env }, keep)
    })
    return this.#change(pulled, 'Adding the default user', 'prepare', contextOf(pulled.spec), (shell) =>
      shell.script('prepare'),
    )
  }

  async #step(layer: Layer, step: Step, title: string): Promise<Layer> {
    const context = contextOf(layer.spec)
    const after = contextAfter(context, step)
    if (step.type !== 'ENV')
      return this.#change(layer, title, step, after, (shell) => this.#perform(shell, step, after))
    this.job.log.announce(title)
    return { key: keyOf(layer.key, step), spec: { ...layer.spec, env: after.env } }
  }

  async #perform(shell: Shell, step: Exclude<Step, { type: 'ENV' }>, context: Context): Promise<unknown> {
    if (step.type === 'RUN')
      return shell.run(step.command, { ...context, user: step.user ? userOf(step.user, context) : context.user })
    if (step.type === 'USER')
      return shell.script('user', context.user, step.sudo ? 'sudo' : '', accountAndGroup(step.name, context)[1] ?? '')
    if (step.type === 'WORKDIR') return shell.script('workdir', context.workdir, ownerOf(undefined, context))
    await shell.receiveUpload(this.job.uploads.read(await this.#upload(step.upload)))
    const owner = ownerOf(step.owner, context)
    return shell.script('copy', step.source, absolute(step.target, context), owner, step.mode ?? '')
  }

  /** A step that changes the disk. */
  #change(layer: Layer, title: string, input: unknown, after: Context, work: (shell: Shell) => Promise<unknown>) {
    const { env, ...defaults } = after
    return this.#cached(title, [layer.key, input], async (keep) => {
      const bench = await this.job.workshop.open(layer.spec, this.#roomy)
      await work(bench.shell)
      return this.#snapshot(
        bench,
        { ...makeupOf(layer.spec), env, defaults },
        { memory: false, since: layer.spec.snapshot },
        keep,
      )
    })
  }

  /** One image, which sandboxes share and need not load, in place of an image with a disk of changes. */
  #pack({ key, spec }: Layer): Promise<Layer> {
    return this.#cached('Packing the image', [key, 'pack'], async (keep) => {
      const bench = await this.job.workshop.open(spec, this.#roomy)
      await bench.shell.script('pack', JSON.stringify(spec.defaults ?? {}))
      return this.#capture(bench, makeupOf(spec), keep)
    })
  }

  #start({ key, spec }: Layer, start: Start): Promise<Layer> {
    return this.#cached(`START ${start.command ?? ''}`, [key, start, spec.resources], async (keep) => {
      const bench = await this.job.workshop.open(spec, spec.resources)
      await bench.shell.start(start, spec.env)
      return this.#snapshot(bench, { ...spec, start }, { memory: true }, keep)
    })
  }

  #snapshot({ id }: Bench, spec: TemplateSpec, how: { memory: boolean; since?: SnapshotRef }, keep: Keep) {
    return this.parts.control.snapshots.whileHeld(id, how.memory, async (_, snapshot) => {
      const size = await (await storeOf(this.parts)).measureSnapshot({ snapshot, since: how.since })
      return keep({ ...spec, snapshot }, { id: snapshot.id, size })
    })
  }

  #capture({ id }: Bench, spec: TemplateSpec, keep: Keep): Promise<Layer> {
    return this.parts.control.snapshots
      .whileImageHeld(id, (image, size) => keep({ ...spec, image, isBuilt: true }, { id: image, size }))
      .finally(() => this.job.workshop.close())
  }

  async #cached(title: string, inputs: unknown[], make: (keep: Keep) => Promise<Layer>): Promise<Layer> {
    const key = keyOf(...inputs)
    const found = this.#isForced ? undefined : await this.#layers.find(key)
    this.job.log.announce(found ? `CACHED ${title}` : title)
    // Another build made that step, so the sandbox that is open here lacks it.
    if (found) await this.job.workshop.close()
    return found ?? make((spec, product) => this.#layers.add(key, spec, product))
  }

  async #upload(name: string) {
    const upload = await this.job.uploads.find(this.job.tenant, name)
    if (!upload) throw new BerthError('not_found', `${name} has not been uploaded, or not in the last day`)
    return upload
  }
}

type Keep = (spec: TemplateSpec, product: Product) => Promise<Layer>
