import { readFileSync } from 'node:fs'
import { dirname, join, relative, resolve } from 'node:path'

/** A folder imports only from those before it. */
const LAYERS = [
  ...['common', 'identity', 'wire', 'linux', 'channels', 'storage', 'guest', 'bridge', 'runtimes', 'images'],
  ...['worker', 'control', 'routing', 'builds', 'edge', 'client', 'mcp', 'cli', 'main'],
]
/** These run as different processes, and meet only through the layers below them. */
const STRANGERS = ['guest', 'bridge', 'worker', 'control']
/** No import path may lead from these programs to the control plane, which holds the signer. */
const VERIFIERS = ['worker', 'bridge', 'agent', 'sudo', 'interpreter']

const IMPORT = /(?:\bfrom|\bimport|\b(?:import|require)\s*\()\s*['"`]([^'"`\n]+)['"`]/g

const layerOf = (file: string) => file.split('/')[0] ?? ''

function importsOf(root: string, file: string): string[] {
  const found = readFileSync(join(root, file), 'utf8').matchAll(IMPORT)
  // Bun finds a TypeScript file without its extension, or under that of JavaScript.
  const fileNamed = (name: string) => relative(root, resolve(root, dirname(file), name)).replace(/(\.[jt]s)?$/, '.ts')
  return [...found].map(([, name = '']) => (/^\.(?!.*\.json$)/.test(name) ? fileNamed(name) : name))
}

function breach(file: string, imported: string): string | undefined {
  const [from, to] = [layerOf(file), layerOf(imported)]
  if (imported === 'bun:ffi') return from === 'linux' ? undefined : 'only linux/ makes system calls'
  if (!imported.endsWith('.ts') || from === to) return undefined
  if (!LAYERS.includes(to) || LAYERS.indexOf(to) > LAYERS.indexOf(from)) return `${to}/ is not below ${from}/`
  return STRANGERS.includes(from) && STRANGERS.includes(to) ? `${from}/ and ${to}/ meet only through wire/` : undefined
}

/** What the source under `root` does against the layering, a line each. */
export function importViolations(root: string): string[] {
  const graph = new Map([...new Bun.Glob('**/*.ts').scanSync(root)].map((file) => [file, importsOf(root, file)]))
  const violations = [...graph].flatMap(([file, imports]) =>
    imports.flatMap((imported) => {
      const why = breach(file, imported)
      return why ? `${file} imports ${imported}: ${why}` : []
    }),
  )
  const keepOut = (program: string, layer: string, why: string) => {
    const reached = new Set([`main/${program}.ts`])
    for (const file of reached) for (const imported of graph.get(file) ?? []) reached.add(imported)
    const forbidden = [...reached].find((file) => layerOf(file) === layer)
    if (forbidden) violations.push(`main/${program}.ts reaches ${forbidden}: ${why}`)
  }
  for (const program of VERIFIERS) keepOut(program, 'control', 'verifiers must not be able to sign')
  keepOut('control', 'mcp', 'the MCP SDK stays out of the process that signs')
  return violations
}
