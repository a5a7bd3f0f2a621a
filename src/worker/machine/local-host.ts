import { randomBytes } from 'node:crypto'
import { closeSync, mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs'
import { mkdir, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { limits, MiB } from '../../common/limits.ts'
import { IMAGE_FILE } from '../../images/image.ts'
import { Cgroup, type CgroupLocation, locateCgroup } from '../../linux/cgroup.ts'
import { identify } from '../../linux/process-identity.ts'
import { socketPair } from '../../linux/unix-sockets.ts'
import type { Runtime } from '../../runtimes/runtime.ts'
import type { Artifacts } from '../../storage/artifacts.ts'
import { readIfPresent } from '../../storage/durable-files.ts'
import type { Pins } from '../../storage/manifest.ts'
import type { SnapshotStore } from '../../storage/snapshot-store.ts'
import type { Launch, Resident } from '../../wire/cluster-calls.ts'
import type { Dialer } from '../egress/dialer.ts'
import type { Guest, Host } from '../host.ts'
import { type BridgeProgram, startBridge } from './bridge-process.ts'
import { type GuestFacts, jailIn, killProcess, LocalGuest, removePartialSaves, restoreFolderIn } from './local-guest.ts'
import { MemoryGuard } from './memory-guard.ts'
import { SpareNamespace } from './network-namespace.ts'

/** gVisor uses a few host tasks for each guest process. This is a backstop behind the guest's own limit. */
const HOST_TASKS = limits.processesPerUser * 16
const SPARE_MEMORY = 256 * MiB
const FACTS_FILE = 'guest.json'

/** The cgroup is noted before it exists, so that whatever a crash leaves can be found. */
type Note = { cgroup: CgroupLocation; guest?: GuestFacts }

export interface LocalHostParts {
  /** Holds a folder for each generation. */
  folder: string
  runtime: Runtime
  /** The builds that a new guest gets. A restored one gets those that its snapshot pins. */
  builds: { runtime: string; agent: string }
  bridge: BridgeProgram
  artifacts: Artifacts
  store: SnapshotStore
  dialer: Dialer
}

const nameOf = ({ sandbox, generation }: Resident) => `${sandbox}.${generation}`
const procField = (file: string, pattern: RegExp) => pattern.exec(readFileSync(`/proc/${file}`, 'latin1'))?.[1] ?? ''

/** Runs guests on this machine. */
export class LocalHost implements Host {
  readonly #namespaces = new SpareNamespace()
  readonly #cpuFeatures = procField('cpuinfo', /^flags\s*: (.*)$/m).split(' ')

  constructor(private readonly parts: LocalHostParts) {
    mkdirSync(parts.folder, { recursive: true })
    this.#namespaces.replenish()
  }

  async start(launch: Launch): Promise<Guest> {
    const { artifacts, runtime, store } = this.parts
    const { sandbox, generation, resources, snapshot } = launch
    if (Number(procField('meminfo', /^MemAvailable:\s*(\d+)/m)) * 1024 < SPARE_MEMORY) {
      throw new BerthError('unavailable', 'the worker is out of memory')
    }
    const manifest = snapshot && (await store.manifest(snapshot))
    const pins = manifest && snapshot.memory ? this.#restorable(manifest.pins) : this.#currentPins(launch.image)
    const folder = join(this.parts.folder, nameOf(launch))
    const name = `berth-${randomBytes(8).toString('hex')}`
    const site = { name, folder, build: artifacts.folder(pins.runtime.build, 'runtime') }
    const imageFile = join(artifacts.folder(pins.image, 'image'), IMAGE_FILE)
    const agentFolder = artifacts.folder(pins.agent, 'agent')
    const restoreFolder = restoreFolderIn(folder)

    await mkdir(restoreFolder, { recursive: true })
    const cgroup = new Cgroup(locateCgroup(name))
    writeNote(folder, { cgroup: cgroup.location })
    const memoryBytes = resources.memoryMiB * MiB
    cgroup.create({ memoryBytes, cpus: resources.cpus, tasks: HOST_TASKS })

    using network = await this.#namespaces.take()

    // If a step fails, closing these ends the bridge, and the manager's clean-up kills the rest.
    const [bridgeEnd, transportFd] = socketPair()
    const startRuntime = async () => {
      if (manifest) await store.load(snapshot.id, manifest, restoreFolder)
      const restoreFrom = snapshot?.memory ? restoreFolder : undefined
      const spec = {
        ...site,
        cgroupPath: cgroup.location.path,
        networkPath: network.path,
        imageFile,
        agentFolder,
        resources,
        transportFd,
        restoreFrom,
      }
      const pid = await new MemoryGuard(cgroup, memoryBytes).whileStarting(runtime.start(spec))
      if (restoreFrom) rm(restoreFrom, { recursive: true, force: true }).catch(() => {})
      return pid
    }
    const bridgeConfig = { sandbox, generation, jail: jailIn(folder) }
    const started = await Promise.allSettled([
      startRuntime(),
      startBridge(this.parts.bridge, bridgeConfig, bridgeEnd, cgroup, network.path),
    ])
    for (const fd of [bridgeEnd, transportFd]) closeSync(fd)
    this.#namespaces.replenish()

    const processes = { runtime: identityOf(started[0], 'runtime'), bridge: identityOf(started[1], 'bridge') }
    const guest = { site, resources, pins, processes }
    writeNote(folder, { cgroup: cgroup.location, guest })
    return new LocalGuest(guest, cgroup, runtime, store, this.parts.dialer)
  }

  async adopt(wanted: Resident[]): Promise<Map<string, Guest>> {
    const sandboxes = new Map(wanted.map((resident) => [nameOf(resident), resident.sandbox]))
    const guests = new Map<string, Guest>()
    for (const name of await readdir(this.parts.folder)) {
      const folder = join(this.parts.folder, name)
      const [sandbox, note] = [sandboxes.get(name), await readNote(folder)]
      if (!sandbox || !note?.guest) await remove(folder)
      else {
        await removePartialSaves(folder)
        guests.set(
          sandbox,
          new LocalGuest(note.guest, new Cgroup(note.cgroup), this.parts.runtime, this.parts.store, this.parts.dialer),
        )
      }
    }
    return guests
  }

  destroy(resident: Resident): Promise<void> {
    return remove(join(this.parts.folder, nameOf(resident)))
  }

  #currentPins(image: string): Pins {
    const { runtime, builds } = this.parts
    return {
      image,
      agent: builds.agent,
      runtime: { name: runtime.name, build: builds.runtime },
      cpuFeatures: this.#cpuFeatures,
    }
  }

  #restorable(pins: Pins): Pins {
    const refuse = (why: string) =>
      new BerthError('snapshot_unusable', `this worker cannot restore the snapshot: ${why}`)
    if (pins.runtime.name !== this.parts.runtime.name) throw refuse(`it was taken with ${pins.runtime.name}`)
    const missing = pins.cpuFeatures.filter((feature) => !this.#cpuFeatures.includes(feature))
    if (missing.length > 0) throw refuse(`its CPU lacks ${missing.join(', ')}`)
    return pins
  }
}

function identityOf(started: PromiseSettledResult<number>, what: string) {
  if (started.status === 'rejected') throw started.reason
  const identity = identify(started.value)
  if (!identity) throw new Error(`the ${what} process ended as soon as it started`)
  return identity
}

function writeNote(folder: string, note: Note): void {
  const path = join(folder, FACTS_FILE)
  writeFileSync(`${path}.new`, JSON.stringify(note))
  renameSync(`${path}.new`, path)
}

async function readNote(folder: string): Promise<Note | undefined> {
  const text = await readIfPresent(join(folder, FACTS_FILE))
  // A power cut can leave it empty, and leaves nothing else to find.
  return text?.length ? JSON.parse(text.toString()) : undefined
}

async function remove(folder: string): Promise<void> {
  const note = await readNote(folder)
  if (note?.guest) killProcess(note.guest.processes.bridge)
  if (note) await new Cgroup(note.cgroup).destroy()
  await rm(folder, { recursive: true, force: true, maxRetries: 3 })
}
