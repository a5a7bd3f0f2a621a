import { openSync, readSync } from 'node:fs'
import { createRequire } from 'node:module'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { inspect } from 'node:util'
import { runInThisContext } from 'node:vm'
import type { JavaScriptCell } from './javascript-kernel.ts'
import type { Failure, Output } from './kernel.ts'
import { END_MARK } from './piped-cells.ts'

/** The engine's `Math.random` cannot be seeded again, so this replaces it. Gives the way to drop what is drawn ahead. */
function replaceRandom(): () => void {
  const source = openSync('/dev/urandom', 'r')
  const words = new Uint32Array(8192)
  let left = 0
  const draw = () => {
    if (left === 0) left = readSync(source, words) / words.BYTES_PER_ELEMENT
    return words[--left] as number
  }
  Math.random = () => ((draw() >>> 5) * 2 ** 26 + (draw() >>> 6)) / 2 ** 53
  return () => {
    left = 0
    // Bun keeps 128 UUIDs' worth of random bytes ahead too.
    for (let count = 0; count < 256; count++) crypto.randomUUID()
  }
}

function resultOf(value: unknown): Output {
  const result = {
    type: 'result',
    is_main_result: true,
    text: typeof value === 'string' ? value : inspect(value),
  } as const
  try {
    const isPlain = Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype)
    return isPlain ? { ...result, json: JSON.parse(JSON.stringify(value)) } : result
  } catch {
    return result
  }
}

function failureOf(thrown: unknown): Failure {
  const { name = 'Error', message = inspect(thrown), stack = '' } = Object(thrown)
  const ownFrame = /\n.*(\/\.berth\/agent\/|\((native|unknown|node:vm)\b).*/g
  return { type: 'error', name: String(name), value: String(message), traceback: String(stack).replace(ownFrame, '') }
}

function transpile({ code, loader }: JavaScriptCell): string {
  try {
    return new Bun.Transpiler({ loader, replMode: true, deadCodeElimination: false }).transformSync(code)
  } catch (error) {
    const errors: unknown[] = error instanceof AggregateError ? error.errors : [error]
    throw new SyntaxError(errors.map((each) => Object(each).message).join('; '))
  }
}

/** REPL mode keeps a cell's declarations, allows `await` and `import`, and gives the last expression's value. */
async function evaluate(cell: JavaScriptCell): Promise<Output | undefined> {
  const completion = await runInThisContext(transpile(cell), {
    filename: join(process.cwd(), `cell-${cell.number}.${cell.loader}`),
    breakOnSigint: true,
    importModuleDynamically: (name: string) => import(Bun.resolveSync(name, process.cwd())),
  })
  const value = await completion?.value
  return value === undefined ? undefined : resultOf(value)
}

/** The program of a JavaScript kernel. */
export async function runJavaScriptCells(): Promise<void> {
  const reseed = replaceRandom()
  const writers = [process.stdout, process.stderr].map((stream) => stream.write.bind(stream))
  let interrupt = (_: Error) => {}
  process.on('SIGINT', () => interrupt(new Error('the cell was interrupted')))
  process.on('uncaughtException', console.error).on('unhandledRejection', console.error)
  Object.assign(globalThis, { require: createRequire(join(process.cwd(), 'cell.js')) })

  for await (const line of createInterface({ input: process.stdin })) {
    const cell: JavaScriptCell = JSON.parse(line)
    if (cell.adopt) reseed()
    Object.assign(process.env, cell.adopt)
    const replaced = Object.keys(cell.env).map((name) => [name, process.env[name]] as const)
    Object.assign(process.env, cell.env)
    const output = await new Promise<Output | undefined>((resolve, reject) => {
      interrupt = reject
      evaluate(cell).then(resolve, reject)
    }).catch(failureOf)
    for (const [name, value] of replaced) {
      if (value === undefined) delete process.env[name]
      else process.env[name] = value
    }
    const outcomes = [JSON.stringify(output)]
    for (const [index, write] of writers.entries()) write(`${END_MARK}${cell.number} ${outcomes[index] ?? ''}\n`)
  }
}
