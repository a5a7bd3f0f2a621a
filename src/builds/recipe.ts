import { posix } from 'node:path'
import { BerthError } from '../common/errors.ts'
import { KiB, limits } from '../common/limits.ts'
import type { Makeup } from '../control/store/sandboxes.ts'
import { DEFAULT_PATH, DEFAULT_USER } from '../wire/guest-layout.ts'

export type Step = { force?: boolean } & (
  | { type: 'RUN'; command: string; user?: string }
  | { type: 'COPY'; source: string; target: string; owner?: string; mode?: string; upload: string }
  | { type: 'ENV'; pairs: [name: string, value: string][] }
  | { type: 'WORKDIR'; path: string }
  | { type: 'USER'; name: string; sudo: boolean }
)

export type Origin = { template: string } | { image: string; credentials?: { username: string; password: string } }

export interface Recipe {
  origin: Origin
  steps: Step[]
  /** `user` is the template's own, unless given. */
  start?: { command?: string; ready: string; user?: string }
  guardedPorts?: number[]
  /** Uses nothing from the cache. */
  force?: boolean
}

/** What earlier steps have set for those that follow. */
export type Context = Pick<Makeup, 'env'> & Required<Makeup>['defaults']

export const contextOf = ({ env, defaults }: Makeup): Context => ({ env, user: DEFAULT_USER, workdir: '', ...defaults })

const tooManyVariables = () =>
  new BerthError('too_large', `the variables are over ${limits.sandboxEnvironment / KiB} KiB`)

const VARIABLE = /\\\$|\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::([-+])((?:[^{}]|\{\w+\})*))?\})/g

/** As in a Dockerfile: `$A`, `${A}`, `${A:-otherwise}` and `${A:+instead}`. A backslash keeps a dollar sign. */
export function expand(text: string, env: Record<string, string>): string {
  const known = new Map(Object.entries({ PATH: DEFAULT_PATH, ...env }))
  let added = 0
  return text.replace(VARIABLE, (_, bare?: string, braced?: string, test?: string, word = '') => {
    const name = bare ?? braced
    if (!name) return '$'
    const value = known.get(name) ?? ''
    const usesWord = test === '-' ? !value : test === '+' && value
    const result = usesWord ? expand(word, env) : value
    added += result.length
    if (added > limits.sandboxEnvironment) throw tooManyVariables()
    return result
  })
}

/** A relative path starts from the working folder, which is the user's home until a step sets it. */
export function absolute(path: string, { env, workdir, user }: Context): string {
  const home = user === 'root' ? '/root' : user.startsWith('#') ? '/' : `/home/${user}`
  const expanded = expand(path, env).replace(/^~(?=\/|$)/, home)
  const slash = /(^|\/)\.{0,2}$/.test(expanded) ? '/' : ''
  return posix.join(posix.resolve(workdir || home, expanded), slash)
}

const ACCOUNT = /^([A-Za-z_][\w.-]{0,31}|\d{1,9})$/

export function accountAndGroup(text: string, { env }: Context): string[] {
  const names = expand(text, env).split(':')
  if (names.length > 2 || !names.every((name) => ACCOUNT.test(name)))
    throw new BerthError('invalid_argument', `${JSON.stringify(text)} is not USER or USER:GROUP`)
  return names
}

/** As the agent takes it: a name, or `#` and a number. */
const asUser = (name = '') => name.replace(/^\d/, '#$&')

/** For one command, which runs with its user's own groups. */
export function userOf(text: string, context: Context): string {
  const [name, group = name] = accountAndGroup(text, context)
  if (group !== name) throw new BerthError('unimplemented', `a user runs with its own groups, so leave out :${group}`)
  return asUser(name)
}

/** As chown takes it. With no group, a name has its own, and a number the same number. */
export function ownerOf(text: string | undefined, context: Context): string {
  const [name = '', group = /^\d/.test(name) ? name : ''] = accountAndGroup(
    text ?? context.user.replace('#', ''),
    context,
  )
  return `${name}:${group}`
}

export function contextAfter(context: Context, step: Step): Context {
  if (step.type === 'USER') return { ...context, user: asUser(accountAndGroup(step.name, context)[0]) }
  if (step.type === 'WORKDIR') return { ...context, workdir: posix.resolve(absolute(step.path, context)) }
  if (step.type !== 'ENV') return context
  const changes = step.pairs.map(([name, value]) => [name, expand(value, context.env)])
  const env = { ...context.env, ...Object.fromEntries(changes) }
  if (Buffer.byteLength(JSON.stringify(env)) > limits.sandboxEnvironment) throw tooManyVariables()
  return { ...context, env }
}

/** Clients send a Dockerfile's `ARG` as a step, even one that comes before `FROM` and is part of the image's name. */
export function imageName(text: string, steps: Step[]): string {
  const pairs = steps.flatMap((step) => (step.type === 'ENV' ? step.pairs : []))
  const firstValues = Object.fromEntries(pairs.toReversed())
  // Twice, for an argument whose value is made of others.
  const image = expand(expand(text, firstValues), firstValues)
  if (!/^[\w[][!-~]{0,999}$/.test(image))
    throw new BerthError('invalid_argument', `${JSON.stringify(image)} is not the name of an image`)
  if (image === 'scratch')
    throw new BerthError('invalid_argument', 'a template cannot start from scratch; use a small image, such as busybox')
  return image
}

/** For the log. Variables' values can be secret. */
export function describe(step: Step): string {
  if (step.type === 'RUN') return `RUN ${step.command}`
  if (step.type === 'COPY') return `COPY ${step.source} ${step.target}`
  if (step.type === 'ENV') return `ENV ${step.pairs.map(([name]) => name).join(' ')}`
  return `${step.type} ${step.type === 'USER' ? step.name : step.path}`
}
