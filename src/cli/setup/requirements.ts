import { closeSync, existsSync, fstatSync, readFileSync } from 'node:fs'
import { BerthError, messageOf } from '../../common/errors.ts'
import { run } from '../../common/run.ts'
import { DEBIAN_KEYRING } from '../../images/debian.ts'
import { missingControllers } from '../../linux/cgroup.ts'
import { peerInode, socketPair } from '../../linux/unix-sockets.ts'
import { BRIDGE_UID_BASE } from '../../wire/bridge-calls.ts'

export interface Finding {
  need: string
  /** Unset if the need is met. */
  problem?: string
  /** The Debian or Ubuntu package that would meet it. */
  package?: string
}

export const tool = (name: string, from: string): Finding => ({
  need: name,
  package: from,
  problem: Bun.which(name, { PATH: `${process.env.PATH}:/usr/sbin:/sbin` })
    ? undefined
    : `not installed; it is in the package ${from}`,
})

async function attempt(need: string, advice: string, probe: () => unknown): Promise<Finding> {
  try {
    await probe()
    return { need }
  } catch (error) {
    return { need, problem: `${messageOf(error).replaceAll('\n', ' ')}; ${advice}` }
  }
}

function probeSocketDiagnostics(): void {
  const pair = socketPair()
  try {
    peerInode(fstatSync(pair[0]).ino)
  } finally {
    for (const fd of pair) closeSync(fd)
  }
}

function probeUids(): void {
  const ranges = readFileSync('/proc/self/uid_map', 'utf8').trim().split('\n')
  const covers = (range: string) => {
    const [first = 0, , count = 0] = range.trim().split(/\s+/).map(Number)
    return first < BRIDGE_UID_BASE && first + count > BRIDGE_UID_BASE + 2 ** 22
  }
  if (!ranges.some(covers)) throw new Error('this user namespace maps too few uids')
}

/** What running sandboxes needs. */
export async function checkMachine(): Promise<Finding[]> {
  const isRoot = process.getuid?.() === 0
  const lacking = missingControllers()
  const container = 'a container must be privileged, and not rootless'
  const unshare = tool('unshare', 'util-linux')
  const namespaces = () => run(['unshare', '--mount', '--net', '--pid', '--fork', 'unshare', '--user', 'true'])
  return [
    { need: 'root', problem: isRoot ? undefined : 'Berth makes namespaces and cgroups; run it with sudo' },
    {
      need: 'cgroups',
      problem: lacking.length ? `no ${lacking.join(', ')} controller under /sys/fs/cgroup` : undefined,
    },
    unshare,
    tool('ip', 'iproute2'),
    tool('nft', 'nftables'),
    ...(isRoot && !unshare.problem ? [await attempt('namespaces', container, namespaces)] : []),
    await attempt('a uid for each bridge', container, probeUids),
    await attempt('Unix socket diagnostics', 'load the module with `modprobe unix_diag`', probeSocketDiagnostics),
  ]
}

/** What building the base image and fetching gVisor need. */
export const checkBuildTools = (): Finding[] => [
  tool('mmdebstrap', 'mmdebstrap'),
  tool('mkfs.erofs', 'erofs-utils'),
  {
    need: "Debian's archive keys",
    package: 'debian-archive-keyring',
    problem: existsSync(DEBIAN_KEYRING) ? undefined : 'not installed; they are in the package debian-archive-keyring',
  },
]

/** What virtual machines need besides. */
export const checkMachineTools = (): Finding[] => [tool('mkfs.ext4', 'e2fsprogs')]

export const canInstall = (finding: Finding) => Boolean(finding.package && Bun.which('apt-get'))

/** Installs what apt can provide, and fails naming all else that is missing. */
export async function meet(findings: Finding[], say: (line: string) => void): Promise<void> {
  const unmet = findings.filter(({ problem }) => problem)
  const hopeless = unmet.filter((finding) => !canInstall(finding))
  if (hopeless.length > 0) {
    throw new BerthError('unavailable', hopeless.map(({ need, problem }) => `needs ${need}: ${problem}`).join('\n'))
  }
  if (unmet.length === 0) return
  const packages = unmet.flatMap((finding) => finding.package ?? [])
  say(`Installing with apt: ${packages.join(', ')}`)
  // A broken third-party source fails the update, and need not stop the install.
  await run(['apt-get', 'update']).catch(() => {})
  await run(['apt-get', '-o', 'DPkg::Lock::Timeout=300', 'install', '--yes', '--no-install-recommends', ...packages])
}
