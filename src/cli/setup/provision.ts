import { access, constants, copyFile } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { run } from '../../common/run.ts'
import { BASE_RECIPE, buildBaseImage } from '../../images/base-image.ts'
import { bootstrap, DEBIAN_SUITE } from '../../images/debian.ts'
import { Artifacts, share } from '../../storage/artifacts.ts'
import { Bucket } from '../../storage/bucket.ts'
import { fingerprint } from '../../storage/digest.ts'
import { PublishedArtifacts } from '../../storage/published-artifacts.ts'
import { s3Settings } from '../../storage/s3-settings.ts'
import { GUEST_PROGRAMS } from '../../wire/guest-layout.ts'
import type { DataFolder } from '../data-folder.ts'
import type { Builds, RuntimeName, WorkerConfig } from '../process-config.ts'
import { BuildCache, removeUnfinished } from './build-cache.ts'
import { provenFirecracker } from './firecracker.ts'
import type { FirecrackerOptions } from './firecracker-programs.ts'
import { bundle, compile, QUICK_START, systemLibraries } from './programs.ts'
import { checkBuildTools, meet } from './requirements.ts'

export const DEFAULT_CACHE_FOLDER = '/var/cache/berth'
export const DEFAULT_BOOT_SECONDS = 20
const OLDEST_GVISOR = 20240729

type Say = (line: string) => void
type Provided = Pick<WorkerConfig, 'builds' | 'runtimes'>

interface Sources {
  cache: BuildCache
  published: PublishedArtifacts | undefined
  say: Say
}

export interface ProvisionOptions extends FirecrackerOptions {
  cacheDir: string
  /** Unset, it is Firecracker if a guest boots here. */
  runtime?: RuntimeName
  runsc?: string
  /** s3://BUCKET[/PREFIX] */
  store?: string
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

async function gvisor({ cache, published, say }: Sources, own: string | undefined): Promise<string> {
  if (own) {
    await requireRecentGvisor(own)
    return cache.get(['runsc', fingerprint(own)], (folder) => copyFile(own, join(folder, 'runsc')))
  }
  return cache.getAgreed(published, 'runtime', ['runsc', DEBIAN_SUITE], async (folder, root) => {
    await meet(checkBuildTools(), say)
    say(`Fetching gVisor from Debian ${DEBIAN_SUITE}`)
    await bootstrap(root, ['--variant=extract', '--include=runsc'], () => {})
    await copyFile(join(root, 'usr/bin/runsc'), join(folder, 'runsc'))
  })
}

const baseImage = ({ cache, published, say }: Sources) =>
  cache.getAgreed(published, 'image', ['base', BASE_RECIPE], async (folder, root) => {
    await meet(checkBuildTools(), say)
    say('Building the base template, once (about a minute)')
    await buildBaseImage(root, folder, (step) => say(`  ${step}`))
  })

/** A listing shows a wrong address, bucket or key before anything is built. */
async function artifactsIn(store: string): Promise<PublishedArtifacts> {
  const bucket = new Bucket(s3Settings(store, process.env))
  await bucket.list('recipes', { limit: 1 })
  return new PublishedArtifacts(bucket)
}

/** Gives an installation all that its workers run. What their snapshots will pin goes to the bucket, if there is one. */
export async function provision(data: DataFolder, options: ProvisionOptions, say: Say): Promise<Provided> {
  const published = options.store ? await artifactsIn(options.store) : undefined
  const provided = await install(data, options, published, say)
  const { image, agent, runtime } = provided.builds
  for (const digest of [image, agent, runtime]) await published?.publish(digest, new Artifacts(data.artifacts))
  return provided
}

/** Builds or finds each artifact, and gives the installation its own links to it. */
async function install(
  data: DataFolder,
  options: ProvisionOptions,
  published: Sources['published'],
  say: Say,
): Promise<Provided> {
  const bridge = await bundle('bridge')
  const programs = await Promise.all(GUEST_PROGRAMS.map(bundle))
  const libraries = systemLibraries()
  const fingerprints = libraries.map(([, path]) => fingerprint(path))
  using cache = await BuildCache.open(options.cacheDir, say)
  const sources = { cache, published, say }
  await removeUnfinished(data.artifacts)
  const bun = await cache.get(['bun', Bun.revision], (folder) => copyFile(process.execPath, join(folder, 'bun')))
  const compiler = [bun, JSON.stringify(QUICK_START)]
  const common = {
    bun,
    bridge: await cache.get([...compiler, bridge], (folder) => compile('bridge', folder)),
    agent: await cache.get([...compiler, ...programs, ...fingerprints], async (folder) => {
      await share(join(cache.artifacts.folder(bun, 'Bun'), 'bun'), join(folder, 'bun'))
      for (const [name, path] of libraries) await copyFile(path, join(folder, name))
      for (const name of GUEST_PROGRAMS) await compile(name, folder)
    }),
    image: await baseImage(sources),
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
  const builds: Builds = { ...common, runtime: await gvisor(sources, options.runsc) }
  await adopt(builds)
  say(`Sandboxes run in gVisor${machine ? `, as Firecracker cannot: ${machine.problem}` : ''}`)
  return { builds, runtimes: ['gvisor'] }
}
