import { closeSync, existsSync, openSync, readFileSync } from 'node:fs'
import { copyFile, rm, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError, messageOf } from '../../common/errors.ts'
import { SECOND } from '../../common/limits.ts'
import { run } from '../../common/run.ts'
import { DEBIAN_SUITE } from '../../images/debian.ts'
import { assembleKernel } from '../../images/guest-kernel.ts'
import { kernelBoot } from '../../linux/process-identity.ts'
import { AGENT_IMAGE, firecracker } from '../../runtimes/firecracker/firecracker.ts'
import { GUEST_INIT, GUEST_MODULES } from '../../runtimes/firecracker/guest-init.ts'
import { jailed } from '../../runtimes/firecracker/jail.ts'
import { Artifacts, share } from '../../storage/artifacts.ts'
import { fingerprint } from '../../storage/digest.ts'
import { readIfPresent, replaceFile } from '../../storage/durable-files.ts'
import { BootSnapshots } from '../../worker/machine/boot-snapshots.ts'
import { pinsFor } from '../../worker/machine/compatibility.ts'
import type { DataFolder } from '../data-folder.ts'
import { STOP_SIGNALS } from '../shared.ts'
import type { BuildCache } from './build-cache.ts'
import { checkBuildTools, checkMachineTools, meet } from './requirements.ts'

export interface FirecrackerOptions {
  cacheDir: string
  runtime?: string
  /** The folder that holds `firecracker` and `jailer`. By default they are looked for on PATH. */
  firecracker?: string
  guestKernel?: string
  guestInitramfs?: string
  bootSeconds: number
}

type Say = (line: string) => void
type Programs = { firecracker: string; jailer: string; version: string }

const PROGRAMS = ['firecracker', 'jailer'] as const
/** By their changelog: before 1.15.1 a restore moves the guest's monotonic clock, and in 1.16.0 it can hang VSOCK. */
const SUPPORTED = '>=1.15.1 <2.0.0-0'
const BROKEN = ['1.16.0']
const PROBE_SIZE = { cpus: 1, memoryMiB: 256, diskMiB: 16 }
const VERDICT_FILE = 'firecracker-probe.json'

async function versionOf(path: string): Promise<string> {
  const version = /^(?:Firecracker|Jailer) v(\S+)$/m.exec(
    (await run([path, '--version']).catch(() => [])).join('\n'),
  )?.[1]
  if (!version) throw new Error(`${path} does not run, or is not Firecracker's`)
  return version
}

/** Throws, naming what is wrong with the programs. */
export async function findFirecracker({
  firecracker: folder,
}: Pick<FirecrackerOptions, 'firecracker'>): Promise<Programs> {
  const [firecracker = '', jailer = ''] = PROGRAMS.map((name) => {
    const path = Bun.which(name, { PATH: folder ?? process.env.PATH })
    if (!path)
      throw new Error(`there is no ${name} ${folder ? `in ${folder}` : 'on PATH, and BERTH_FIRECRACKER is not set'}`)
    return path
  })
  const [version, jailers] = [await versionOf(firecracker), await versionOf(jailer)]
  if (version !== jailers) throw new Error(`${firecracker} is version ${version}, and its jailer ${jailers}`)
  if (!Bun.semver.satisfies(version.replace(/-.*/, ''), SUPPORTED) || BROKEN.includes(version)) {
    throw new Error(`${firecracker} is version ${version}, and Berth needs 1.15.1, or 1.16.1 or later`)
  }
  return { firecracker, jailer, version }
}

function requireKvm(): void {
  try {
    closeSync(openSync('/dev/kvm', 'r+'))
  } catch (error) {
    throw new Error(`/dev/kvm is unusable (${messageOf(error)}); turn on virtualization, or nested virtualization`)
  }
}

function checkOwnFiles({ guestKernel, guestInitramfs }: FirecrackerOptions): void {
  for (const path of [guestKernel, guestInitramfs]) {
    if (path && !existsSync(path)) throw new BerthError('invalid_argument', `there is no file ${path}`)
  }
  if (guestKernel && readFileSync(guestKernel).toString('latin1', 0, 4) !== '\x7fELF') {
    throw new BerthError('invalid_argument', `${guestKernel} is not an uncompressed kernel (vmlinux)`)
  }
}

const fingerprints = (...paths: (string | undefined)[]) => paths.map((path) => (path ? fingerprint(path) : ''))

/** The builds that differ from gVisor's. They need no KVM. */
export async function buildFirecracker(
  cache: BuildCache,
  programs: Programs,
  agent: string,
  options: FirecrackerOptions,
  say: Say,
) {
  const { guestKernel, guestInitramfs } = options
  const recipe = ['kernel', DEBIAN_SUITE, GUEST_INIT, ...GUEST_MODULES, ...fingerprints(guestKernel)]
  const kernel = await cache.get(recipe, async (folder, root) => {
    await meet(checkBuildTools(), say)
    say(`Assembling the guests' kernel from Debian ${DEBIAN_SUITE}`)
    await assembleKernel(root, folder, guestKernel)
  })
  const parts = fingerprints(programs.firecracker, programs.jailer, guestInitramfs)
  return {
    kernel,
    runtime: await cache.get([kernel, ...parts], async (folder) => {
      for (const name of PROGRAMS) await copyFile(programs[name], join(folder, name))
      const from = cache.artifacts.folder(kernel, 'kernel')
      await share(join(from, jailed.kernel), join(folder, jailed.kernel))
      // Linux unpacks archives in turn, so the operator's can add modules or replace the init.
      const archives = [join(from, jailed.initramfs), ...(guestInitramfs ? [guestInitramfs] : [])]
      await writeFile(join(folder, jailed.initramfs), Buffer.concat(archives.map((path) => readFileSync(path))))
    }),
    agent: await cache.get([AGENT_IMAGE, agent], async (folder) => {
      await meet(checkBuildTools(), say)
      await run(['mkfs.erofs', '--quiet', join(folder, AGENT_IMAGE), cache.artifacts.folder(agent, 'agent')])
    }),
  }
}

/** A verdict holds for these programs and this kernel, until the machine restarts. */
const probeKey = (
  { firecracker, jailer }: Programs,
  { bootSeconds, guestKernel, guestInitramfs }: FirecrackerOptions,
) => [kernelBoot(), bootSeconds, ...fingerprints(firecracker, jailer, guestKernel, guestInitramfs)].join()

/** All that can be said without a boot: a problem, or the programs and perhaps the last probe's verdict on them. */
export async function assessFirecracker(
  options: FirecrackerOptions,
): Promise<{ problem: string } | { programs: Programs; verdict?: { problem?: string } }> {
  checkOwnFiles(options)
  let programs: Programs
  try {
    programs = await findFirecracker(options)
    requireKvm()
  } catch (error) {
    return { problem: messageOf(error) }
  }
  const remembered = JSON.parse(String((await readIfPresent(join(options.cacheDir, VERDICT_FILE))) ?? '{}'))
  return { programs, verdict: remembered.key === probeKey(programs, options) ? remembered : undefined }
}

/** A guest outlives this process. So a signal only hurries the work, and takes effect once that has cleaned up. */
async function finishBeforeStopping<T>(work: Promise<T>, hurry: () => unknown): Promise<T> {
  let received: NodeJS.Signals | undefined
  const defer = (signal: NodeJS.Signals) => {
    received = signal
    hurry()
  }
  for (const signal of STOP_SIGNALS) process.on(signal, defer)
  try {
    return await work
  } finally {
    for (const signal of STOP_SIGNALS) process.off(signal, defer)
    if (received) process.kill(process.pid, received)
  }
}

interface Setting {
  cache: BuildCache
  data: DataFolder
  adopt(digests: object): Promise<void>
  say: Say
}

/** Firecracker's builds, if a guest has been seen to boot and be saved here. `/dev/kvm` alone proves nothing. */
export async function provenFirecracker(
  { cache, data, adopt, say }: Setting,
  { agent, image }: { agent: string; image: string },
  options: FirecrackerOptions,
): Promise<{ problem: string } | { version: string; builds: { runtime: string; agent: string } }> {
  const assessed = await assessFirecracker(options)
  if ('problem' in assessed) return assessed
  const { programs, verdict } = assessed
  // An operator who names it gets another try.
  if (verdict?.problem && !options.runtime) return { problem: verdict.problem }
  await meet(checkMachineTools(), say)
  const { kernel: _, ...builds } = await buildFirecracker(cache, programs, agent, options, say)
  await adopt(builds)
  if (verdict && !verdict.problem) return { version: programs.version, builds }

  say(`Trying whether Firecracker boots a guest here (up to ${options.bootSeconds} s)`)
  const folder = join(data.run, 'probe')
  const boots = new BootSnapshots(folder, {
    artifacts: new Artifacts(data.artifacts),
    bootMs: options.bootSeconds * SECOND,
  })
  const probe = boots
    .get(firecracker, pinsFor(firecracker, builds, image), PROBE_SIZE)
    .then(() => undefined, messageOf)
    .finally(() => rm(folder, { recursive: true, force: true }))
  const problem = await finishBeforeStopping(probe, () => boots.abandonBoot().catch(() => {}))
  await replaceFile(join(options.cacheDir, VERDICT_FILE), JSON.stringify({ key: probeKey(programs, options), problem }))
  return problem ? { problem } : { version: programs.version, builds }
}
