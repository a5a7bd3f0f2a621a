import { run } from '../../common/run.ts'

export interface FirecrackerOptions {
  cacheDir: string
  runtime?: string
  /** The folder that holds `firecracker` and `jailer`. By default they are looked for on PATH. */
  firecracker?: string
  guestKernel?: string
  guestInitramfs?: string
  bootSeconds: number
}

export type Programs = { firecracker: string; jailer: string; version: string }

export const PROGRAMS = ['firecracker', 'jailer'] as const
/** By their changelog: before 1.15.1 a restore moves the guest's monotonic clock, and in 1.16.0 it can hang VSOCK. */
const SUPPORTED = '>=1.15.1 <2.0.0-0'
const BROKEN = ['1.16.0']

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
