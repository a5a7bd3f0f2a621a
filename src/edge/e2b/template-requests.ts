import { posix } from 'node:path'
import { z } from 'zod'
import { imageName, type Recipe, type Step } from '../../builds/recipe.ts'
import { limits } from '../../common/limits.ts'
import { DEFAULT_TAG, splitReference } from '../../control/templates.ts'
import { notBuilt } from '../api.ts'
import { optional } from './fields.ts'
import { Name, Size, VariableName, withoutNul } from './requests.ts'

// The shapes of E2B's requests about templates.

const text = withoutNul.min(1)
const orUnset = <T extends z.ZodType<string, string>>(schema: T) =>
  z.union([z.literal('').transform(() => undefined), schema]).optional()
const Source = text.refine((path) => !/^\.\.(\/|$)/.test(posix.normalize(path)), "is outside the build's files")

export const FilesHash = z.string().regex(/^\w{1,128}$/)
const Tags = z.array(Name).max(limits.tagsPerCall)

export const NewTemplate = z
  .strictObject({
    name: optional(z.string()),
    alias: optional(z.string()),
    tags: optional(z.array(z.string())),
    ...Size,
    minFreeDiskMb: optional(z.int().min(0)),
  })
  .transform(({ name, alias, tags = [], ...size }) => {
    const [bare, tag] = splitReference(name ?? alias ?? '')
    const all = tag === undefined ? tags : [tag, ...tags]
    return { name: bare, tags: all.length > 0 ? all : [DEFAULT_TAG], size }
  })
  .refine(({ name, tags }) => Tags.safeParse(tags).success && Name.safeParse(name).success, {
    error: `a name and its tags take up to 128 letters, digits, dots, hyphens and underscores, and ${limits.tagsPerCall} tags at most`,
  })

/** The client sends these with every step. Only it acts on the last three. */
const step = <Type extends string, Args extends z.ZodType>(type: Type, args: Args) =>
  z.strictObject({
    type: z.literal(type),
    args,
    force: optional(z.boolean()),
    filesHash: optional(FilesHash),
    forceUpload: optional(z.boolean()),
    resolveSymlinks: optional(z.boolean()),
    gzip: optional(z.boolean()),
  })

const Pairs = z
  .array(withoutNul)
  .transform((words) => words.flatMap((word, at) => (at % 2 ? [] : [[word, words[at + 1]]])) as unknown)
  .pipe(z.array(z.tuple([VariableName, z.string()])))

const BuildStep = z
  .discriminatedUnion('type', [
    step('RUN', z.tuple([withoutNul, orUnset(text)])),
    step('COPY', z.tuple([Source, text, orUnset(text), orUnset(z.string().regex(/^[0-7]{1,4}$/))])).extend({
      filesHash: FilesHash,
    }),
    step('ENV', Pairs),
    step('WORKDIR', z.tuple([text])),
    step('USER', z.tuple([text, z.enum(['true', 'false']).optional()])),
  ])
  .transform((step): Step => {
    const { force } = step
    if (step.type === 'RUN') return { type: 'RUN', force, command: step.args[0], user: step.args[1] }
    if (step.type === 'ENV') return { type: 'ENV', force, pairs: step.args }
    if (step.type === 'WORKDIR') return { type: 'WORKDIR', force, path: step.args[0] }
    if (step.type === 'USER') return { type: 'USER', force, name: step.args[0], sudo: step.args[1] === 'true' }
    const [source, target, owner, mode] = step.args
    return { type: 'COPY', force, source, target, owner, mode, upload: step.filesHash }
  })

const Registry = z
  .looseObject({ type: z.string() })
  .refine(({ type }) => {
    if (type !== 'registry') throw notBuilt(`logging in to ${type} registries; pass their token as a password`)
    return true
  })
  .pipe(z.strictObject({ type: z.string(), username: text, password: text }))

/** What E2B's clients name when a template has no FROM of its own. */
const CLIENTS_DEFAULT_IMAGE = /^e2bdev\/base(:latest)?$/

export const StartBuild = z
  .strictObject({
    fromImage: optional(text),
    fromTemplate: optional(text),
    fromImageRegistry: optional(Registry),
    steps: optional(z.array(BuildStep).max(limits.buildSteps)),
    startCmd: optional(withoutNul),
    readyCmd: optional(withoutNul),
    force: optional(z.boolean()),
  })
  .refine(({ fromImage, fromTemplate }) => !fromImage !== !fromTemplate, 'give one of fromImage and fromTemplate')
  .transform(
    ({
      fromImage: image,
      fromTemplate = 'base',
      fromImageRegistry,
      steps = [],
      startCmd,
      readyCmd,
      force,
    }): Recipe => ({
      origin:
        image && !CLIENTS_DEFAULT_IMAGE.test(image)
          ? { image: imageName(image, steps), credentials: fromImageRegistry }
          : { template: fromTemplate },
      steps,
      start: startCmd || readyCmd ? { command: startCmd || undefined, ready: readyCmd || 'true' } : undefined,
      force,
    }),
  )

export const BuildStatus = z.object({
  logsOffset: z.coerce
    .number()
    .int()
    .min(0)
    .max(2 ** 31 - 1)
    .default(0),
  limit: z.coerce.number().int().min(1).max(100_000).default(100_000),
})
export const AssignTags = z.strictObject({ target: text, tags: Tags.min(1) })
export const RemoveTags = z.strictObject({ name: text, tags: Tags.min(1) })
