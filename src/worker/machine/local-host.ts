import { closeSync, mkdirSync, readFileSync } from 'node:fs'
import { mkdir, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { MiB } from '../../common/limits.ts'
import { socketPair } from '../../linux/unix-sockets.ts'
import type { Runtime } from '../../runtimes/runtime.ts'
import type { FetchedArtifacts } from '../../storage/fetched-artifacts.ts'
import type { Pins } from '../../storage/manifest.ts'
import { type Launch, type Offer, type Resident, shortfall } from '../../wire/cluster-calls.ts'
import type { Guest, Host } from '../host.ts'
import type { BootSnapshots } from './boot-snapshots.ts'
import { startGuestsBridge } from './bridge-process.ts'
import { cpuFeatures, needsOf, pinsFor } from './compatibility.ts'
import { readNote, removeGuestFolder, writeNote } from './guest-folder.ts'
import { type GuestParts, LocalGuest, removePartialSaves, restoreFolderIn } from './local-guest.ts'
import { linkFor, SpareNamespace } from './network-namespace.ts'
import { RuntimeLaunch } from './runtime-launch.ts'

const SPARE_MEMORY = 256 * MiB

export interface LocalHostParts extends Omit<GuestParts, 'runtime'> {
  /** Holds a folder for each generation. */
  folder: string
  /** New guests get the first. A guest that is adopted may have any of `known`. */
  runtimes: { offered: [Runtime, ...Runtime[]]; known: Runtime[] }
  /** The builds that a new guest gets. A restored one gets those that its snapshot pins. */
  builds: { runtime: string; agent: string }
  boots: BootSnapshots
  fetched?: FetchedArtifacts
}

const nameOf = ({ sandbox, generation }: Resident) => `${sandbox}.${generation}`
const availableMemory = () =>
  Number(/^MemAvailable:\s*(\d+)/m.exec(readFileSync('/proc/meminfo', 'latin1'))?.[1]) * 1024

/** Runs guests on this machine. */
export class LocalHost implements Host {
  readonly offer: Offer
  readonly #namespaces: SpareNamespace

  constructor(private readonly parts: LocalHostParts) {
    const [first, ...others] = parts.runtimes.offered
    this.offer = { runtimes: [first.name, ...others.map(({ name }) => name)], cpuFeatures: cpuFeatures() }
    mkdirSync(parts.folder, { recursive: true })
    this.#namespaces = new SpareNamespace(linkFor(first))
    this.#namespaces.replenish()
  }

  async start(launch: Launch): Promise<Guest> {
    const { store, runtimes, builds, boots } = this.parts
    const { sandbox, generation, resources, snapshot } = launch
    if (availableMemory() < SPARE_MEMORY) throw new BerthError('unavailable', 'the worker is out of memory')
    const manifest = snapshot && (await store.manifest(snapshot))
    const pins = manifest && snapshot.memory ? manifest.pins : pinsFor(runtimes.offered[0], builds, launch.image)
    const lack = shortfall(this.offer, needsOf(pins))
    if (lack) throw new BerthError('snapshot_unusable', `this worker cannot restore the snapshot: ${lack}`)

    await this.parts.fetched?.obtain(nameOf(launch), pins)
    const parts = this.#partsFor(pins)
    const { runtime } = parts
    const booted = runtime.dial && !snapshot?.memory && (await boots.get(runtime, pins, resources))
    const folder = join(this.parts.folder, nameOf(launch))
    const launching = new RuntimeLaunch(parts, folder, pins, resources)
    const restoreFolder = restoreFolderIn(folder)
    await launching.prepare()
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
    const facts = { sandbox, generation, site: launching.site, resources, pins }
    const startBoth = async () => {
      // If a step fails, closing these ends the bridge, and the manager's clean-up kills the rest.
      const [bridgeEnd, transportFd] = socketPair()
      const bridge = startGuestsBridge(parts.bridge, facts, launching.cgroups, bridgeEnd, network.path)
      const runtime = startRuntime(transportFd)
      await Promise.allSettled([runtime, bridge])
      for (const fd of [bridgeEnd, transportFd]) closeSync(fd)
      return { runtime: await runtime, bridge: await bridge }
    }
    const started = runtime.dial ? startRuntime().then((runtime) => ({ runtime })) : startBoth()
    const guest = { ...facts, processes: await started.finally(() => this.#namespaces.replenish()) }
    const note = { cgroup: launching.cgroups.guest.location, guest }
    writeNote(folder, note)
    return new LocalGuest(note, parts)
  }

  async adopt(wanted: Resident[]): Promise<Map<string, Guest>> {
    const sandboxes = new Map(wanted.map((resident) => [nameOf(resident), resident.sandbox]))
    const guests = new Map<string, Guest>()
    await this.parts.boots.tidy()
    const pins = new Map<string, Pins>()
    for (const name of await readdir(this.parts.folder)) {
      const folder = join(this.parts.folder, name)
      const [sandbox, note] = [sandboxes.get(name), await readNote(folder)]
      if (!sandbox || !note?.guest) await removeGuestFolder(folder)
      else {
        await removePartialSaves(folder)
        pins.set(name, note.guest.pins)
        guests.set(sandbox, new LocalGuest({ ...note, guest: note.guest }, this.#partsFor(note.guest.pins)))
      }
    }
    await this.parts.fetched?.adopt(pins)
    return guests
  }

  async destroy(resident: Resident): Promise<void> {
    await removeGuestFolder(join(this.parts.folder, nameOf(resident)))
    await this.parts.fetched?.release(nameOf(resident))
  }

  #partsFor(pins: Pins): GuestParts {
    const runtime = this.parts.runtimes.known.find(({ name }) => name === pins.runtime.name)
    if (!runtime) throw new Error(`this Berth has no runtime named ${pins.runtime.name}`)
    return { ...this.parts, runtime }
  }
}
