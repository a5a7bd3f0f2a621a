import { closeSync, readFileSync } from 'node:fs'
import { mkdir, rm } from 'node:fs/promises'
import { availableParallelism } from 'node:os'
import { basename } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { MiB } from '../../common/limits.ts'
import { systemClock } from '../../linux/clock.ts'
import { socketPair } from '../../linux/unix-sockets.ts'
import type { Runtime } from '../../runtimes/runtime.ts'
import type { FetchedArtifacts } from '../../storage/fetched-artifacts.ts'
import type { Pins } from '../../storage/manifest.ts'
import { type Blueprint, type Offer, shortfall } from '../../wire/cluster-calls.ts'
import { StartQueue } from '../start-queue.ts'
import type { BootSnapshots } from './boot-snapshots.ts'
import { startGuestsBridge } from './bridge-process.ts'
import { cpuFeatures, needsOf, pinsFor } from './compatibility.ts'
import { type Note, writeNote } from './guest-folder.ts'
import { type GuestParts, LocalGuest, restoreFolderIn } from './local-guest.ts'
import { linkFor, SpareNamespace } from './network-namespace.ts'
import { RuntimeLaunch } from './runtime-launch.ts'

const SPARE_MEMORY = 256 * MiB
/** The runtime and the bridge start side by side. */
const CORES_PER_START = 2

export interface StarterParts extends Omit<GuestParts, 'runtime'> {
  /** New guests get the first. A guest that is adopted may have any of `known`. */
  runtimes: { offered: [Runtime, ...Runtime[]]; known: Runtime[] }
  /** The builds that a new guest gets. A restored one gets those that its snapshot pins. */
  builds: { runtime: string; agent: string }
  boots: BootSnapshots
  fetched?: FetchedArtifacts
}

/** Creates take turns, and the pool yields to all. Any other start goes ahead, as a move's callers are stalled. */
type Purpose = 'create' | 'pool' | 'other'

export const hasMemoryFor = (bytes: number) =>
  Number(/^MemAvailable:\s*(\d+)/m.exec(readFileSync('/proc/meminfo', 'latin1'))?.[1]) * 1024 >= bytes + SPARE_MEMORY

/** Starts a runtime and its bridge, which belong to no sandbox until a manager names one. */
export class GuestStarter {
  readonly offer: Offer
  readonly #namespaces: SpareNamespace
  readonly #queue = new StartQueue(Math.ceil(availableParallelism() / CORES_PER_START), systemClock)

  constructor(private readonly parts: StarterParts) {
    const [first, ...others] = parts.runtimes.offered
    this.offer = { runtimes: [first.name, ...others.map(({ name }) => name)], cpuFeatures: cpuFeatures() }
    this.#namespaces = new SpareNamespace(linkFor(first))
    this.#namespaces.replenish()
  }

  /** What it has fetched is kept under the folder's name. If this fails, the caller removes the folder. */
  async start(
    { image, resources, snapshot }: Blueprint,
    folder: string,
    purpose: Purpose,
    makeRoom?: () => Promise<void>,
  ) {
    const { store, runtimes, builds, boots } = this.parts
    const manifest = snapshot && (await store.manifest(snapshot))
    const pins = manifest && snapshot.memory ? manifest.pins : pinsFor(runtimes.offered[0], builds, image)
    const lack = shortfall(this.offer, needsOf(pins))
    if (lack) throw new BerthError('snapshot_unusable', `this worker cannot restore the snapshot: ${lack}`)

    await this.parts.fetched?.obtain(basename(folder), pins)
    const parts = this.#partsFor(pins)
    const { runtime } = parts
    const booted = runtime.dial && !snapshot?.memory && (await boots.get(runtime, pins, resources))
    using _turn = purpose === 'create' ? await this.#queue.turn() : undefined
    await makeRoom?.()
    const launching = new RuntimeLaunch(parts, folder, pins, resources)
    const restoreFolder = restoreFolderIn(folder)
    await launching.prepare()
    if (purpose === 'pool') launching.cgroups.setYielding(true)
    await mkdir(restoreFolder)
    using network = await this.#namespaces.take(linkFor(runtime))

    const startRuntime = async (transportFd?: number) => {
      if (manifest) await store.load(snapshot.id, manifest, restoreFolder)
      const from = snapshot?.memory ? restoreFolder : booted
      const restore = from ? { folder: from, isShared: from === booted } : undefined
      const process = await launching.start({ transportFd, networkPath: network.path, restore })
      if (snapshot?.memory) rm(restoreFolder, { recursive: true, force: true }).catch(() => {})
      return process
    }
    const startBoth = async () => {
      // If a step fails, closing these ends the bridge, and the caller's clean-up kills the rest.
      const [bridgeEnd, transportFd] = socketPair()
      const bridge = startGuestsBridge(parts.bridge, folder, launching.cgroups, bridgeEnd, network.path)
      const runtime = startRuntime(transportFd)
      await Promise.allSettled([runtime, bridge])
      for (const fd of [bridgeEnd, transportFd]) closeSync(fd)
      return { runtime: await runtime, bridge: await bridge }
    }
    const started = runtime.dial ? startRuntime().then((runtime) => ({ runtime })) : startBoth()
    const processes = await started.finally(() => this.#namespaces.replenish())
    const guest = { site: launching.site, resources, pins, processes }
    const note = { cgroup: launching.cgroups.guest.location, guest }
    writeNote(folder, note)
    return this.guestOf(note)
  }

  guestOf(note: Required<Note>): LocalGuest {
    return new LocalGuest(note, this.#partsFor(note.guest.pins))
  }

  #partsFor(pins: Pins): GuestParts {
    const runtime = this.parts.runtimes.known.find(({ name }) => name === pins.runtime.name)
    if (!runtime) throw new Error(`this Berth has no runtime named ${pins.runtime.name}`)
    return { ...this.parts, runtime }
  }
}
