import { existsSync, mkdirSync, readdirSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { run } from '../../../../src/common/run.ts'
import { fromCondaForge, PROGRAMS_FOLDER } from '../programs.ts'

/** Later releases refuse cgroup v1. */
const VERSION = '1.34.3'
const DEBIAN_PACKAGES = ['containerd', 'runc', 'containernetworking-plugins']

/** Unpacked, as installing them would start a containerd for the whole machine. */
async function containerRuntime(): Promise<string> {
  const root = join(PROGRAMS_FOLDER, DEBIAN_PACKAGES.join('+'))
  if (existsSync(join(root, 'complete'))) return root
  console.log(`Unpacking from Debian: ${DEBIAN_PACKAGES.join(', ')}`)
  rmSync(root, { recursive: true, force: true })
  mkdirSync(root, { recursive: true })
  await run(['apt-get', 'update']).catch(() => {})
  await run(['env', '-C', root, 'apt-get', 'download', ...DEBIAN_PACKAGES])
  for (const name of readdirSync(root)) await run(['dpkg-deb', '--extract', join(root, name), root])
  writeFileSync(join(root, 'complete'), '')
  return root
}

/** Installs all that a node runs, once. */
export async function nodePrograms(): Promise<{ path: string; networkPlugins: string }> {
  const kubernetes = [`kubernetes-server=${VERSION}`, `kubernetes-client=${VERSION}`] as const
  const conda = await fromCondaForge(...kubernetes, 'etcd', 'kubernetes-helm', 'coredns')
  const debian = await containerRuntime()
  return {
    path: [conda, join(debian, 'usr/bin'), join(debian, 'usr/sbin'), '/usr/sbin:/usr/bin:/sbin:/bin'].join(':'),
    networkPlugins: join(debian, 'usr/lib/cni'),
  }
}
