import { createHash } from 'node:crypto'
import { statSync } from 'node:fs'
import { copyFile, mkdir, mkdtemp, rm, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { run } from '../../common/run.ts'
import { BASE_RECIPE, buildBaseImage } from '../../images/base-image.ts'
import { bootstrap, DEBIAN_SUITE } from '../../images/debian.ts'
import { Artifacts, share } from '../../storage/artifacts.ts'
import { readIfPresent, replaceFile } from '../../storage/durable-files.ts'
import type { DataFolder } from '../data-folder.ts'
import type { Builds } from '../process-config.ts'
import { bundle, systemLibraries } from './programs.ts'
import { checkBuildTools, meet } from './requirements.ts'

export const DEFAULT_CACHE_FOLDER = '/var/cache/berth'
const OLDEST_GVISOR = 20240729

type Say = (line: string) => void

/** What every installation on a machine can share, found again by the recipe that made it. */
class BuildCache {
  readonly artifacts: Artifacts

  constructor(private readonly folder: string) {
    this.artifacts = new Artifacts(folder)
  }

  async get(recipe: string[], build: (folder: string, scratch: string) => Promise<unknown>): Promise<string> {
    const index = join(this.folder, `recipe-${createHash('sha256').update(JSON.stringify(recipe)).digest('hex')}`)
    const known = (await readIfPresent(index))?.toString()
    if (known && this.artifacts.has(known)) return known
    await mkdir(this.folder, { recursive: true, mode: 0o700 })
    const scratch = await mkdtemp(join(this.folder, 'scratch-'))
    const digest = await this.artifacts
      .create((folder) => build(folder, join(scratch, 'root')))
      .finally(() => rm(scratch, { recursive: true, force: true }))
    await replaceFile(index, digest)
    return digest
  }
}

function fingerprint(path: string): string {
  const { size, mtimeMs } = statSync(path)
  return `${path} ${size} ${mtimeMs}`
}

/** A build from source does not know its release, and is taken on trust. */
async function requireRecentGvisor(path: string): Promise<void> {
  const version = (await run([path, '--version'])).join(' ')
  const release = Number(/\b(20\d{6})\./.exec(version)?.[1])
  if (release < OLDEST_GVISOR) {
    throw new BerthError('invalid_argument', `${path} is gVisor ${release}, and Berth needs ${OLDEST_GVISOR} or later`)
  }
}

async function gvisor(cache: BuildCache, own: string | undefined, say: Say): Promise<string> {
  if (own) {
    await requireRecentGvisor(own)
    return cache.get(['runsc', fingerprint(own)], (folder) => copyFile(own, join(folder, 'runsc')))
  }
  return cache.get(['runsc', DEBIAN_SUITE], async (folder, root) => {
    await meet(checkBuildTools(), say)
    say(`Fetching gVisor from Debian ${DEBIAN_SUITE}`)
    await bootstrap(root, ['--variant=extract', '--include=runsc'], () => {})
    await copyFile(join(root, 'usr/bin/runsc'), join(folder, 'runsc'))
  })
}

const baseImage = (cache: BuildCache, say: Say) =>
  cache.get(['base', BASE_RECIPE], async (folder, root) => {
    await meet(checkBuildTools(), say)
    say('Building the base template, once (about a minute)')
    await buildBaseImage(root, folder, (step) => say(`  ${step}`))
  })

/** Builds or finds all that a worker runs, and gives the installation its own links to it. */
export async function provision(
  data: DataFolder,
  options: { cacheDir: string; runsc?: string },
  say: Say,
): Promise<Builds> {
  const cache = new BuildCache(options.cacheDir)
  const [bridge, agent, sudo] = await Promise.all([bundle('bridge'), bundle('agent'), bundle('sudo')])
  const libraries = systemLibraries()
  const bun = await cache.get(['bun', Bun.revision], (folder) => copyFile(process.execPath, join(folder, 'bun')))
  const builds = {
    bun,
    bridge: await cache.get([bridge], (folder) => writeFile(join(folder, 'bridge.js'), bridge)),
    agent: await cache.get([bun, agent, sudo, ...libraries.map(([, path]) => fingerprint(path))], async (folder) => {
      await share(join(cache.artifacts.folder(bun, 'Bun'), 'bun'), join(folder, 'bun'))
      for (const [name, path] of libraries) await copyFile(path, join(folder, name))
      await writeFile(join(folder, 'agent.js'), agent)
      await writeFile(join(folder, 'sudo.js'), sudo)
    }),
    runtime: await gvisor(cache, options.runsc, say),
    image: await baseImage(cache, say),
  }
  const artifacts = new Artifacts(data.artifacts)
  for (const digest of Object.values(builds)) await artifacts.adopt(digest, cache.artifacts)
  return builds
}
