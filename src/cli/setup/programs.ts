import { readFileSync } from 'node:fs'
import { basename, join } from 'node:path'
import { GUEST_LOADER } from '../../wire/guest-layout.ts'

/** One of the programs in src/main, as a single file. */
export async function bundle(name: string): Promise<string> {
  const entrypoints = [join(import.meta.dir, '../../main', `${name}.ts`)]
  // Without whitespace there are no comments naming the checkout, so the digest is the same wherever that lies.
  const { outputs } = await Bun.build({ entrypoints, target: 'bun', minify: { whitespace: true, syntax: true } })
  return (await outputs[0]?.text()) ?? ''
}

/** The loader and C libraries that this very Bun runs on, by the names that it asks for them. */
export function systemLibraries(): [name: string, path: string][] {
  const mapped = readFileSync('/proc/self/maps', 'utf8').match(/\/\S+$/gm) ?? []
  return [GUEST_LOADER, 'libc.so.6', 'libm.so.6', 'libdl.so.2', 'libpthread.so.0'].map((name) => {
    const path = mapped.find((path) => basename(path) === name)
    if (!path) throw new Error(`needs glibc 2.34 or later: ${name} is not among this process's libraries`)
    return [name, path]
  })
}
