import { readFileSync } from 'node:fs'
import { basename, join } from 'node:path'
import { GUEST_LOADER } from '../../wire/guest-layout.ts'

function build(name: string, options: Partial<Bun.BuildConfig> = {}) {
  const entrypoints = [join(import.meta.dir, '../../main', `${name}.ts`)]
  // Without whitespace there are no comments naming the checkout, so the digest is the same wherever that lies.
  return Bun.build({ entrypoints, target: 'bun', minify: { whitespace: true, syntax: true }, ...options })
}

/** One of the programs in src/main, as a single text. */
export const bundle = async (name: string) => (await (await build(name)).outputs[0]?.text()) ?? ''

/** It then starts with nothing to parse, and loads each of Bun's own modules only when that is first needed. */
export const QUICK_START = { format: 'cjs', bytecode: true, banner: '"use strict";' } as const

/** Writes NAME.js, and beside it the bytecode for this very Bun. */
export const compile = (name: string, outdir: string) => build(name, { ...QUICK_START, outdir }).then(() => {})

/** The loader and C libraries that this very Bun runs on, by the names that it asks for them. */
export function systemLibraries(): [name: string, path: string][] {
  const mapped = readFileSync('/proc/self/maps', 'utf8').match(/\/\S+$/gm) ?? []
  return [GUEST_LOADER, 'libc.so.6', 'libm.so.6', 'libdl.so.2', 'libpthread.so.0'].map((name) => {
    const path = mapped.find((path) => basename(path) === name)
    if (!path) throw new Error(`needs glibc 2.34 or later: ${name} is not among this process's libraries`)
    return [name, path]
  })
}
