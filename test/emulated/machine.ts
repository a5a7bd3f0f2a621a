import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { copyFileSync, mkdirSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { BuildCache } from '../../src/cli/setup/build-cache.ts'
import { checkBuildTools, checkMachineTools, meet, tool } from '../../src/cli/setup/requirements.ts'
import { run } from '../../src/common/run.ts'
import { bootstrap, DEBIAN_SUITE } from '../../src/images/debian.ts'
import { KERNEL_PACKAGE } from '../../src/images/guest-kernel.ts'

// A whole machine in software, with cgroup v2, nested KVM and no network. It shows behaviour, and never speed.

const CHECKOUT = join(import.meta.dir, '../..')
const DONE = /^emulated machine: exit code (\d+)/
const PACKAGES = [
  KERNEL_PACKAGE,
  'tiny-initramfs',
  'iproute2',
  'nftables',
  'e2fsprogs',
  'procps',
  'erofs-utils',
  'mmdebstrap',
  'cpio',
]

/** It also reaps orphans, as an init must. */
const INIT = `#!/bin/bash
export PATH=/usr/sbin:/usr/bin HOME=/root TMPDIR=/job/tmp BERTH_CACHE_DIR=/job/cache BERTH_EMULATED=1
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t tmpfs run /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup; ln -s /proc/self/fd /dev/fd
modprobe -a virtio_blk kvm_amd tun veth unix_diag
mount -o noatime,nobarrier /dev/vda /job; ip link set lo up; cd /job/checkout
{ bash /job/run 2>&1 | cat; echo "emulated machine: exit code \${PIPESTATUS[0]}"; sleep 1; echo b >/proc/sysrq-trigger; } &
while :; do wait; done
`

const system = (cache: BuildCache) =>
  cache.get(['emulated machine', DEBIAN_SUITE, INIT, ...PACKAGES], async (folder, root) => {
    console.log('Building the emulated machine, once')
    await bootstrap(root, ['--variant=minbase', `--include=${PACKAGES.join()}`], () => {})
    writeFileSync(join(root, 'init'), INIT, { mode: 0o755 })
    mkdirSync(join(root, 'job'))
    const kernel = readdirSync(join(root, 'boot')).find((name) => name.startsWith('vmlinuz')) as string
    copyFileSync(join(root, 'boot', kernel), join(folder, 'vmlinuz'))
    await run(['mkfs.ext4', '-q', '-O', '^has_journal', '-d', root, join(folder, 'root.ext4'), '500M'])
  })

interface Job {
  /** For bash, in a copy of the checkout. */
  script: string
  cacheDir: string
  /** What it needs from that cache, as it can build nothing that has to be fetched. */
  artifacts: string[]
  /** Folders to bring along, by their names under /job. */
  folders?: Record<string, string>
}

async function pack({ script, cacheDir, artifacts, folders = {} }: Job, contents: string, disk: string): Promise<void> {
  for (const name of ['tmp', 'cache', 'checkout']) mkdirSync(join(contents, name), { recursive: true })
  const copy = (from: string, names: string[], to: string) =>
    run(['cp', '-a', '--reflink=auto', ...names.map((name) => join(from, name)), join(contents, to)])
  const recipes = readdirSync(cacheDir).filter((name) => name.startsWith('recipe-'))
  await copy(cacheDir, [...recipes, ...new Set(artifacts)], 'cache')
  await copy(
    CHECKOUT,
    readdirSync(CHECKOUT).filter((name) => name !== '.git'),
    'checkout',
  )
  for (const [name, from] of Object.entries(folders)) await run(['cp', '-aL', from, join(contents, name)])
  writeFileSync(join(contents, 'run'), script)
  await run(['mkfs.ext4', '-q', '-O', '^has_journal', '-E', 'lazy_itable_init=1', '-d', contents, disk, '24G'])
}

/** Runs the job as root, showing its output, and returns its exit code. */
export async function emulate(job: Job): Promise<number> {
  await meet([tool('qemu-system-x86_64', 'qemu-system-x86'), ...checkMachineTools(), ...checkBuildTools()], console.log)
  const scratch = mkdtempSync(join(tmpdir(), 'berth-emulated-'))
  try {
    const [contents, disk] = [join(scratch, 'job'), join(scratch, 'job.ext4')]
    let built: string
    {
      using cache = await BuildCache.open(job.cacheDir, console.log)
      built = cache.artifacts.folder(await system(cache), 'emulated machine')
    }
    await pack(job, contents, disk)
    rmSync(contents, { recursive: true })
    const options = [
      ...'-M q35 -accel tcg,tb-size=1024 -cpu max -m 6144 -nic none -no-reboot -nodefaults -display none -serial stdio'.split(
        ' ',
      ),
      ...['-smp', '1', '-kernel', join(built, 'vmlinuz')],
      ...['-append', 'console=ttyS0 loglevel=3 panic=-1 mitigations=off root=/dev/nvme0n1 rootwait rw init=/init'],
      ...['-drive', `file=${join(built, 'root.ext4')},format=raw,if=none,id=root,snapshot=on`],
      ...['-device', 'nvme,drive=root,serial=root', '-drive', `file=${disk},format=raw,if=virtio,cache=unsafe`],
    ]
    const qemu = spawn('setpriv', ['--pdeathsig=KILL', 'qemu-system-x86_64', ...options], {
      stdio: ['ignore', 'pipe', 'inherit'],
    })
    let code: string | undefined
    createInterface({ input: qemu.stdout }).on('line', (line) => {
      code ??= DONE.exec(line)?.[1]
      if (code === undefined) console.log(line)
    })
    await once(qemu, 'close')
    if (code === undefined) throw new Error('the emulated machine stopped before its job had ended')
    return Number(code)
  } finally {
    rmSync(scratch, { recursive: true, force: true })
  }
}
