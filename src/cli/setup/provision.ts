import { access, constants, copyFile, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { run } from '../../common/run.ts'
import { BASE_RECIPE, buildBaseImage } from '../../images/base-image.ts'
import { bootstrap, DEBIAN_SUITE } from '../../images/debian.ts'
import { Artifacts, share } from '../../storage/artifacts.ts'
import type { DataFolder } from '../data-folder.ts'
import type { Builds, RuntimeName, WorkerConfig } from '../process-config.ts'
import { BuildCache, fingerprint, removeUnfinished } from './build-cache.ts'
import { type FirecrackerOptions, provenFirecracker } from './firecracker.ts'
import { bundle, systemLibraries } from './programs.ts'
import { checkBuildTools, meet } from './requirements.ts'

export const DEFAULT_CACHE_FOLDER = '/var/cache/berth'
export const DEFAULT_BOOT_SECONDS = 20
const OLDEST_GVISOR = 20240729

type Say = (line: string) => void

export interface ProvisionOptions extends FirecrackerOptions {
  cacheDir: string
  /** Unset, it is Firecracker if a guest boots here. */
  runtime?: RuntimeName
  runsc?: string
}

/** A build from source does not know its release, and is taken on trust. */
async function requireRecentGvisor(path: string): Promise<void> {
  const version = (await run([path, '--version']).catch(() => [])).join(' ')
  if (!version.includes('runsc version'))
    throw new BerthError('invalid_argument', `${path} is not a runsc that can be run`)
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
  options: ProvisionOptions,
  say: Say,
): Promise<Pick<WorkerConfig, 'builds' | 'runtimes'>> {
  const [bridge, agent, sudo] = await Promise.all([bundle('bridge'), bundle('agent'), bundle('sudo')])
  const libraries = systemLibraries()
  using cache = await BuildCache.open(options.cacheDir, say)
  await removeUnfinished(data.artifacts)
  const bun = await cache.get(['bun', Bun.revision], (folder) => copyFile(process.execPath, join(folder, 'bun')))
  const common = {
    bun,
    bridge: await cache.get([bridge], (folder) => writeFile(join(folder, 'bridge.js'), bridge)),
    agent: await cache.get([bun, agent, sudo, ...libraries.map(([, path]) => fingerprint(path))], async (folder) => {
      await share(join(cache.artifacts.folder(bun, 'Bun'), 'bun'), join(folder, 'bun'))
      for (const [name, path] of libraries) await copyFile(path, join(folder, name))
      await writeFile(join(folder, 'agent.js'), agent)
      await writeFile(join(folder, 'sudo.js'), sudo)
    }),
    image: await baseImage(cache, say),
  }
  const artifacts = new Artifacts(data.artifacts)
  const adopt = async (digests: object) => {
    for (const digest of Object.values(digests)) await artifacts.adopt(digest, cache.artifacts)
  }
  await adopt(common)
  await access(join(artifacts.folder(bun, 'Bun'), 'bun'), constants.X_OK).catch(() => {
    throw new BerthError('invalid_argument', `programs cannot run from ${data.root} (noexec?); pass another --data-dir`)
  })

  const named = options.runtime
  const machine = named === 'gvisor' ? undefined : await provenFirecracker({ cache, data, adopt, say }, common, options)
  if (machine && 'builds' in machine) {
    say(`Sandboxes run in Firecracker ${machine.version}`)
    return { builds: { ...common, ...machine.builds }, runtimes: named ? [named] : ['firecracker', 'gvisor'] }
  }
  if (machine && named) throw new BerthError('unavailable', `Firecracker cannot run here: ${machine.problem}`)
  const builds: Builds = { ...common, runtime: await gvisor(cache, options.runsc, say) }
  await adopt(builds)
  say(`Sandboxes run in gVisor${machine ? `, as Firecracker cannot: ${machine.problem}` : ''}`)
  return { builds, runtimes: ['gvisor'] }
}
