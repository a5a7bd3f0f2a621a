import { randomUUID } from 'node:crypto'
import { statSync } from 'node:fs'
import { BerthError } from '../../common/errors.ts'
import { limits } from '../../common/limits.ts'
import { unlessGone } from '../files/entries.ts'
import { findUser, resolvePath } from '../users.ts'
import { Context, type Language } from './context.ts'

/** Every context, among them the one for each language that serves calls which name none. */
export class Contexts {
  readonly #all = new Map<string, Context>()
  readonly #defaults = new Map<Language, Context>()

  list(): Context[] {
    return [...this.#all.values()]
  }

  get(id: string): Context {
    const context = this.#all.get(id)
    if (!context) throw new BerthError('not_found', `context ${JSON.stringify(id)} was not found`)
    return context
  }

  defaultFor(language: Language): Context {
    const known = this.#defaults.get(language)
    const context = known && this.#all.has(known.id) ? known : this.#add(language, '')
    this.#defaults.set(language, context)
    return context
  }

  async create(language: Language, cwd: string): Promise<Context> {
    const context = this.#add(language, cwd)
    await context.restart().catch((error) => {
      this.remove(context)
      throw error
    })
    return context
  }

  remove(context: Context): void {
    this.#all.delete(context.id)
    context.close()
  }

  #add(language: Language, folder: string): Context {
    if (this.#all.size >= limits.codeContexts)
      throw new BerthError('limit_reached', `the sandbox has ${limits.codeContexts} contexts; remove one first`)
    const cwd = resolvePath(folder, findUser())
    if (!unlessGone(() => statSync(cwd))?.isDirectory())
      throw new BerthError('invalid_argument', `the working directory ${cwd} does not exist`)
    const context = new Context(randomUUID(), language, cwd)
    this.#all.set(context.id, context)
    return context
  }
}
