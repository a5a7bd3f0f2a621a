import { closeSync, existsSync, openSync, readFileSync } from 'node:fs'
import { rm } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError, messageOf } from '../../common/errors.ts'
import { SECOND } from '../../common/limits.ts'
import { kernelBoot } from '../../linux/process-identity.ts'
import { firecracker } from '../../runtimes/firecracker/firecracker.ts'
import { Artifacts } from '../../storage/artifacts.ts'
import { readIfPresent, replaceFile } from '../../storage/durable-files.ts'
import { BootSnapshots } from '../../worker/machine/boot-snapshots.ts'
import { pinsFor } from '../../worker/machine/compatibility.ts'
import type { DataFolder } from '../data-folder.ts'
import { STOP_SIGNALS } from '../signals.ts'
import type { BuildCache } from './build-cache.ts'
import { buildFirecracker, fingerprints } from './firecracker-builds.ts'
import { type FirecrackerOptions, findFirecracker, type Programs } from './firecracker-programs.ts'
import { checkMachineTools, meet } from './requirements.ts'

const PROBE_SIZE = { cpus: 1, memoryMiB: 256, diskMiB: 16 }
const VERDICT_FILE = 'firecracker-probe.json'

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
  say(line: string): void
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
