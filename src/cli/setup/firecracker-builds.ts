import { readFileSync } from 'node:fs'
import { copyFile, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { run } from '../../common/run.ts'
import { DEBIAN_SUITE } from '../../images/debian.ts'
import { assembleKernel } from '../../images/guest-kernel.ts'
import { AGENT_IMAGE } from '../../runtimes/firecracker/firecracker.ts'
import { GUEST_INIT, GUEST_MODULES } from '../../runtimes/firecracker/guest-init.ts'
import { jailed } from '../../runtimes/firecracker/jail.ts'
import { share } from '../../storage/artifacts.ts'
import { fingerprint } from '../../storage/digest.ts'
import type { BuildCache } from './build-cache.ts'
import { type FirecrackerOptions, PROGRAMS, type Programs } from './firecracker-programs.ts'
import { checkBuildTools, meet } from './requirements.ts'

export const fingerprints = (...paths: (string | undefined)[]) => paths.map((path) => (path ? fingerprint(path) : ''))

/** The builds that differ from gVisor's. They need no KVM. */
export async function buildFirecracker(
  cache: BuildCache,
  programs: Programs,
  agent: string,
  options: FirecrackerOptions,
  say: (line: string) => void,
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
