import { closeSync, existsSync, statfsSync } from 'node:fs'
import { mkdir, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { within } from '../../common/clock.ts'
import { BerthError, hasCode, messageOf } from '../../common/errors.ts'
import { MiB } from '../../common/limits.ts'
import { type Cgroup, mayStayFrozen } from '../../linux/cgroup.ts'
import { systemClock } from '../../linux/clock.ts'
import { processChange } from '../../linux/process-identity.ts'
import type { PeerCredentials } from '../../linux/unix-sockets.ts'
import type { Runtime, Started } from '../../runtimes/runtime.ts'
import type { Artifacts } from '../../storage/artifacts.ts'
import type { SnapshotStore } from '../../storage/snapshot-store.ts'
import type { Needs, Sample } from '../../wire/cluster-calls.ts'
import type { Link } from '../../wire/link.ts'
import type { ManagerCalls } from '../../wire/manager-calls.ts'
import type { Stream } from '../../wire/stream.ts'
import { boot, rehearse } from '../boot.ts'
import { BridgeConnection } from '../bridge-connection.ts'
import type { Dialer } from '../egress/dialer.ts'
import { LocalNetwork } from '../egress/guest-network.ts'
import type { Guest, SaveRequest, Supervisor } from '../host.ts'
import { type BridgeProgram, connectToBridge, jailIn, startGuestsBridge } from './bridge-process.ts'
import { needsOf } from './compatibility.ts'
import { DISK_FILE, receiveDisk, sendDisk } from './disk-archive.ts'
import { type GuestFacts, type Note, writeNote } from './guest-folder.ts'
import { MemoryGuard } from './memory-guard.ts'
import { RuntimeLaunch } from './runtime-launch.ts'
import { SandboxCgroups } from './sandbox-cgroups.ts'
import { UsageSamples } from './usage-samples.ts'
import { type Processes, verifyPath } from './verification.ts'

const CHECKPOINT_TRIES = 8
const SAVE_PREFIX = 'save-'

const refuse = () => Promise.reject(new BerthError('wrong_state', 'this guest belongs to no sandbox'))
const SERVES_NOBODY: ManagerCalls = {
  violation: refuse,
  resolve: refuse,
  trustedRoots: refuse,
  injection: refuse,
  decided: refuse,
}

export const restoreFolderIn = (folder: string) => join(folder, 'restore')

/** What a worker that died in mid-save left behind. Each can be as large as the guest's memory and disk. */
export async function removePartialSaves(folder: string): Promise<void> {
  for (const name of await readdir(folder)) {
    if (name.startsWith(SAVE_PREFIX)) await rm(join(folder, name), { recursive: true, force: true, maxRetries: 3 })
  }
}

function isOnFullDisk(folder: string): boolean {
  if (!existsSync(folder)) return false
  const { bavail, bsize } = statfsSync(folder)
  return bavail * bsize < MiB
}

export interface GuestParts {
  runtime: Runtime
  bridge: BridgeProgram
  artifacts: Artifacts
  store: SnapshotStore
  dialer: Dialer
  /** How long a virtual machine may take to answer. */
  bootMs: number
}

/** A guest on this machine. */
export class LocalGuest implements Guest {
  readonly network: LocalNetwork
  readonly needs: Needs
  readonly isVirtualMachine: boolean
  private readonly facts: GuestFacts
  private readonly cgroup: Cgroup
  readonly #cgroups: SandboxCgroups
  readonly #memory: MemoryGuard
  readonly #usage: UsageSamples
  isWarm = false
  /** The connection that warmed it up, kept for the manager that claims it. */
  #warmLink: Link | undefined
  #peer: PeerCredentials | undefined

  constructor(
    { cgroup, guest }: Required<Note>,
    private readonly parts: GuestParts,
  ) {
    this.facts = guest
    this.#cgroups = new SandboxCgroups(cgroup)
    this.cgroup = this.#cgroups.guest
    this.needs = needsOf(guest.pins)
    this.isVirtualMachine = Boolean(parts.runtime.dial)
    this.network = new LocalNetwork(parts.dialer, jailIn(guest.site.folder), () => guest.processes.bridge?.pid)
    this.#memory = new MemoryGuard(this.cgroup, guest.resources.memoryMiB * MiB)
    this.#usage = new UsageSamples(this.cgroup, guest.resources.cpus, () => parts.runtime.diskUsed(guest.site))
  }

  /** Takes it as far as a guest can go that belongs to no sandbox. Returns the memory that it then holds. */
  async warmUp({ isRestored, caCertificate }: { isRestored: boolean; caCertificate: string }): Promise<number> {
    const link = await this.connect()
    const bridge = new BridgeConnection(link, SERVES_NOBODY, () => (this.#warmLink = undefined))
    const ready = bridge.call('release').then(async () => {
      if (isRestored) return
      await boot(bridge, this)
      await rehearse(bridge, caCertificate)
    })
    await within(systemClock, this.parts.bootMs, ready, () => new Error('it did not answer in time'))
    this.#warmLink = link
    this.isWarm = true
    // It costs no CPU then, and a template's own processes do not run on for nobody.
    if (mayStayFrozen()) this.freeze()
    this.#cgroups.setYielding(false)
    return this.cgroup.memory().held + this.#cgroups.bridge.memory().held
  }

  isWhole(): boolean {
    return Boolean(this.#warmLink) && !this.death()
  }

  wake(): void {
    this.cgroup.setFrozen(false)
  }

  async connect(): Promise<Link> {
    const kept = this.#warmLink
    this.#warmLink = undefined
    if (kept) {
      this.verify()
      return kept
    }
    const { bridge } = this.facts.processes
    if (!bridge || processChange(bridge) === 'has ended') await this.#replaceBridge()
    const { link, peer } = await connectToBridge(jailIn(this.facts.site.folder), this.#processes())
    this.#peer = peer
    return link
  }

  verify(): void {
    verifyPath(this.#peer ?? { pid: 0, uid: 0 }, this.#processes())
  }

  async sendDisk(stream: Stream): Promise<void> {
    const path = join(restoreFolderIn(this.facts.site.folder), DISK_FILE)
    if (existsSync(path)) await sendDisk(path, stream).finally(() => rm(path, { force: true }))
  }

  async save({ snapshot, previous, exportDisk }: SaveRequest): Promise<string> {
    const { site, resources, pins } = this.facts
    const saved = await this.parts.store.digestOf(snapshot)
    if (saved) return saved
    const folder = join(site.folder, SAVE_PREFIX + snapshot)
    const clear = () => rm(folder, { recursive: true, force: true })
    try {
      await clear()
      await mkdir(folder)
      if (exportDisk) await receiveDisk(exportDisk(), join(folder, DISK_FILE), 2 * resources.diskMiB * MiB)
      else await this.#checkpoint(folder)
      return await this.parts.store.save(snapshot, folder, pins, previous)
    } catch (error) {
      // The runtime does not always say that this is why it failed.
      const isFull =
        hasCode(error, 'ENOSPC', 'EDQUOT') || /no space left/i.test(messageOf(error)) || isOnFullDisk(folder)
      throw isFull ? new BerthError('disk_full', 'there is no room on the server for the snapshot') : error
    } finally {
      clear().catch(() => {})
    }
  }

  freeze(): void {
    this.cgroup.setFrozen(true)
  }

  killBridge(): void {
    this.#cgroups.bridge.kill()
    this.facts.processes.bridge = this.#peer = undefined
  }

  death(): string | undefined {
    const change = processChange(this.facts.processes.runtime)
    if (!change) return undefined
    const exhausted = existsSync(this.cgroup.freezer.path) && this.cgroup.exhausted()
    if (exhausted === 'memory') return `it ran out of memory (${this.facts.resources.memoryMiB} MiB)`
    if (exhausted === 'tasks') return 'it started too many processes'
    const lastWords = this.parts.runtime.lastWords(this.facts.site)
    return `its runtime process ${change}${lastWords ? `: ${lastWords}` : ''}`
  }

  supervise(supervisor: Supervisor): void {
    if (this.death()) return
    // These fail only once the guest is gone, which its bridge reports. A virtual machine cannot outgrow its memory.
    if (!this.isVirtualMachine) this.#memory.run(supervisor).catch(() => {})
    void this.#usage.run()
  }

  samples(): Sample[] {
    return this.#usage.all
  }

  kill(): void {
    this.#memory.stop()
    this.network.close()
    this.#usage.stop()
    this.cgroup.kill()
    this.killBridge()
  }

  /** A checkpoint that will not restore must never be acknowledged. The guest runs on between tries, and may move on. */
  async #checkpoint(folder: string): Promise<void> {
    const { site, pins, resources } = this.facts
    if (this.#isAlone()) this.cgroup.setFrozen(false)
    for (let tries = 1; ; tries++) {
      const { doubt } = await this.#memory.whileSaving(() => this.parts.runtime.checkpoint(this.#started(), folder))
      if (!doubt || (await new RuntimeLaunch(this.parts, `${site.folder}.trial`, pins, resources).canRestore(folder)))
        return
      if (tries === CHECKPOINT_TRIES)
        throw new BerthError('wrong_state', `the sandbox cannot be saved just now: ${doubt}`)
      await rm(folder, { recursive: true })
      await mkdir(folder)
    }
  }

  /** While there is a bridge, the freezer is the bridge's to work. */
  #isAlone(): boolean {
    const { bridge } = this.facts.processes
    return !this.#peer || !bridge || Boolean(processChange(bridge))
  }

  /** A bridge has one transport in its life. So a new transport gets a new bridge, where one can be dialled. */
  async #replaceBridge(): Promise<void> {
    const { facts, parts } = this
    if (!parts.runtime.dial) return
    this.killBridge()
    this.network.close()
    this.cgroup.setFrozen(false)
    await rm(jailIn(facts.site.folder), { recursive: true, force: true })
    const transport = await parts.runtime.dial(this.#started(), parts.bootMs)
    const networkPath = `/proc/${facts.processes.runtime.pid}/ns/net`
    const started = startGuestsBridge(parts.bridge, facts.site.folder, this.#cgroups, transport, networkPath)
    facts.processes.bridge = await started.finally(() => closeSync(transport))
    writeNote(facts.site.folder, { cgroup: this.cgroup.location, guest: facts })
  }

  #started(): Started {
    return { ...this.facts.site, process: this.facts.processes.runtime }
  }

  #processes(): Processes {
    const { runtime, bridge } = this.facts.processes
    if (!bridge) throw new BerthError('unavailable', 'the bridge process has ended')
    return { runtime, bridge }
  }
}
