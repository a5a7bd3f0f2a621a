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

const VARIABLE = /\\\$|\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::([-+])([^${}]*))?\})/g

/** As in a Dockerfile: `$A`, `${A}`, `${A:-otherwise}` and `${A:+instead}`. A backslash keeps a dollar sign. */
export function expand(text: string, env: Record<string, string>): string {
  const known = new Map(Object.entries({ PATH: DEFAULT_PATH, ...env }))
  let added = 0
  return text.replace(VARIABLE, (_, bare?: string, braced?: string, test?: string, word = '') => {
    const name = bare ?? braced
    if (!name) return '$'
    const value = known.get(name) ?? ''
    added += value.length
    if (added > limits.sandboxEnvironment) throw tooManyVariables()
    return test === '-' ? value || word : test === '+' ? value && word : value
  })
}

/** A relative path starts from the working folder, which is the user's home until a step sets it. */
export function absolute(path: string, { env, workdir, user }: Context): string {
  const home = user === 'root' ? '/root' : `/home/${user}`
  const expanded = expand(path, env).replace(/^~(?=\/|$)/, home)
  const slash = /(^|\/)\.{0,2}$/.test(expanded) ? '/' : ''
  return posix.join(posix.resolve(workdir || home, expanded), slash)
}

export function contextAfter(context: Context, step: Step): Context {
  if (step.type === 'USER') return { ...context, user: step.name }
  if (step.type === 'WORKDIR') return { ...context, workdir: posix.resolve(absolute(step.path, context)) }
  if (step.type !== 'ENV') return context
  const changes = step.pairs.map(([name, value]) => [name, expand(value, context.env)])
  const env = { ...context.env, ...Object.fromEntries(changes) }
  if (Buffer.byteLength(JSON.stringify(env)) > limits.sandboxEnvironment) throw tooManyVariables()
  return { ...context, env }
}

/** For the log. Variables' values can be secret. */
export function describe(step: Step): string {
  if (step.type === 'RUN') return `RUN ${step.command}`
  if (step.type === 'COPY') return `COPY ${step.source} ${step.target}`
  if (step.type === 'ENV') return `ENV ${step.pairs.map(([name]) => name).join(' ')}`
  return `${step.type} ${step.type === 'USER' ? step.name : step.path}`
}
