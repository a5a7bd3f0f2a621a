import { mkdtempSync, readFileSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import type * as simulator from './scenarios.ts'

const SOURCE = join(import.meta.dir, '../../src')

/** In that file under src/, text that occurs exactly once, and what takes its place. */
export type Edit = [file: string, sound: string, broken: string]

/** A separate copy of the simulator, built around edited source. The product itself has no way to turn a guard off. */
export async function simulatorWith(edits: Edit[]): Promise<typeof simulator> {
  const edited = new Map<string, string>()
  for (const [file, sound, broken] of edits) {
    const path = join(SOURCE, file)
    const parts = (edited.get(path) ?? readFileSync(path, 'utf8')).split(sound)
    if (parts.length !== 2) throw new Error(`${file} has this ${parts.length - 1} times, not once: ${sound}`)
    edited.set(path, parts.join(broken))
  }
  const outdir = mkdtempSync(join(tmpdir(), 'berth-mutant-'))
  const setup: Bun.BunPlugin['setup'] = (build) => {
    // Libraries are shared with the test, which has loaded them already.
    build.onResolve({ filter: /^(kysely|zod)$/ }, ({ path }) => ({
      path: Bun.resolveSync(path, SOURCE),
      external: true,
    }))
    build.onLoad({ filter: /\.ts$/ }, ({ path }) => ({
      contents: edited.get(path) ?? readFileSync(path),
      loader: 'ts',
    }))
  }
  try {
    const entrypoints = [join(import.meta.dir, 'scenarios.ts')]
    await Bun.build({ entrypoints, outdir, target: 'bun', plugins: [{ name: 'edits', setup }] })
    return await import(join(outdir, 'scenarios.js'))
  } finally {
    rmSync(outdir, { recursive: true })
  }
}
