import { randomBytes } from 'node:crypto'
import { closeSync } from 'node:fs'
import { mkdir } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { MiB, SECOND } from '../../common/limits.ts'
import { IMAGE_FILE } from '../../images/image.ts'
import { identifyStarted, type ProcessIdentity } from '../../linux/process-identity.ts'
import { socketPair } from '../../linux/unix-sockets.ts'
import type { GuestSpec, Runtime, Site } from '../../runtimes/runtime.ts'
import type { Artifacts } from '../../storage/artifacts.ts'
import type { Pins } from '../../storage/manifest.ts'
import type { Resources } from '../../wire/cluster-calls.ts'
import { removeGuestFolder, writeNote } from './guest-folder.ts'
import { MemoryGuard } from './memory-guard.ts'
import { NetworkNamespace } from './network-namespace.ts'
import { SandboxCgroups } from './sandbox-cgroups.ts'

/** A start may take as long as it likes while it works. One that for so long neither loads nor computes is stuck. */
const STUCK = { cpuShare: 0.08, ms: 20 * SECOND, trialMs: SECOND }

/** One runtime process about to start, with its folder and cgroup. */
export class RuntimeLaunch {
  readonly site: Site
  readonly cgroups: SandboxCgroups
  readonly #files: { imageFile: string; agentFolder: string }

  constructor(
    private readonly parts: { runtime: Runtime; artifacts: Artifacts },
    folder: string,
    pins: Pins,
    private readonly resources: Resources,
  ) {
    const { artifacts } = parts
    const name = `berth-${randomBytes(8).toString('hex')}`
    this.site = { name, folder, build: artifacts.folder(pins.runtime.build, 'runtime') }
    this.cgroups = SandboxCgroups.named(name)
    this.#files = {
      imageFile: join(artifacts.folder(pins.image, 'image'), IMAGE_FILE),
      agentFolder: artifacts.folder(pins.agent, 'agent'),
    }
  }

  async prepare(): Promise<void> {
    await mkdir(this.site.folder, { recursive: true })
    writeNote(this.site.folder, { cgroup: this.cgroups.guest.location })
    this.cgroups.create(this.resources)
  }

  /** Returns the process that holds the transport. */
  async start(
    how: Pick<GuestSpec, 'transportFd' | 'networkPath' | 'restore'>,
    stuckMs = STUCK.ms,
  ): Promise<ProcessIdentity> {
    const [cgroup, resources] = [this.cgroups.guest, this.resources]
    let [last, isStuck] = [{ cpu: 0, memory: 0 }, false]
    const watchdog = setInterval(() => {
      const now = { cpu: cgroup.cpuMilliseconds(), memory: cgroup.memoryCharged() }
      isStuck ||= now.cpu - last.cpu < stuckMs * STUCK.cpuShare && Math.abs(now.memory - last.memory) < MiB
      last = now
      if (isStuck) cgroup.kill()
    }, stuckMs)
    try {
      const spec = { ...this.site, ...this.#files, ...how, resources, cgroup }
      const guard = new MemoryGuard(cgroup, resources.memoryMiB * MiB)
      return identifyStarted(await guard.whileStarting(this.parts.runtime.start(spec)), 'runtime')
    } catch (error) {
      throw isStuck ? new BerthError('unavailable', 'the runtime hung as it started') : error
    } finally {
      clearInterval(watchdog)
    }
  }

  /** Whether a checkpoint restores. The copy is connected to nothing, and is destroyed at once. */
  async canRestore(folder: string): Promise<boolean> {
    const sockets = socketPair()
    try {
      await this.prepare()
      using network = await NetworkNamespace.create()
      const how = { transportFd: sockets[0], networkPath: network.path, restore: { folder, isShared: true } }
      return await this.start(how, STUCK.trialMs).then(Boolean, () => false)
    } finally {
      for (const fd of sockets) closeSync(fd)
      await removeGuestFolder(this.site.folder)
    }
  }
}
