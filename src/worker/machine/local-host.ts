import { closeSync, mkdirSync, readFileSync } from 'node:fs'
import { mkdir, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { BerthError } from '../../common/errors.ts'
import { MiB } from '../../common/limits.ts'
import { Cgroup } from '../../linux/cgroup.ts'
import { identify } from '../../linux/process-identity.ts'
import { socketPair } from '../../linux/unix-sockets.ts'
import type { Runtime } from '../../runtimes/runtime.ts'
import type { Artifacts } from '../../storage/artifacts.ts'
import type { Pins } from '../../storage/manifest.ts'
import type { SnapshotStore } from '../../storage/snapshot-store.ts'
import type { Launch, Resident } from '../../wire/cluster-calls.ts'
import type { Dialer } from '../egress/dialer.ts'
import type { Guest, Host } from '../host.ts'
import { type BridgeProgram, startBridge } from './bridge-process.ts'
import { readNote, removeGuestFolder, writeNote } from './guest-folder.ts'
import { jailIn, LocalGuest, removePartialSaves, restoreFolderIn } from './local-guest.ts'
import { SpareNamespace } from './network-namespace.ts'
import { RuntimeLaunch } from './runtime-launch.ts'

const SPARE_MEMORY = 256 * MiB
/** The flags that programs use. The rest come and go with the kernel and microcode, and would strand snapshots. */
const INSTRUCTIONS = /^(s?sse|avx|amx|fma|f16c|bmi|v?aes|v?pclmul|sha_ni|popcnt|movbe|adx|rdrand|rdseed|xsave|gfni|abm)/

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
    const { store } = this.parts
    const { sandbox, generation, resources, snapshot } = launch
    if (Number(procField('meminfo', /^MemAvailable:\s*(\d+)/m)) * 1024 < SPARE_MEMORY) {
      throw new BerthError('unavailable', 'the worker is out of memory')
    }
    const manifest = snapshot && (await store.manifest(snapshot))
    const pins = manifest && snapshot.memory ? this.#restorable(manifest.pins) : this.#currentPins(launch.image)
    const folder = join(this.parts.folder, nameOf(launch))
    const runtime = new RuntimeLaunch(this.parts, folder, pins, resources)
    const { site, cgroups } = runtime
    const restoreFolder = restoreFolderIn(folder)
    await runtime.prepare()
    await mkdir(restoreFolder)
    using network = await this.#namespaces.take()

    // If a step fails, closing these ends the bridge, and the manager's clean-up kills the rest.
    const [bridgeEnd, transportFd] = socketPair()
    const startRuntime = async () => {
      if (manifest) await store.load(snapshot.id, manifest, restoreFolder)
      const restoreFrom = snapshot?.memory ? restoreFolder : undefined
      const pid = await runtime.start({ transportFd, networkPath: network.path, restoreFrom })
      if (restoreFrom) rm(restoreFrom, { recursive: true, force: true }).catch(() => {})
      return pid
    }
    const bridgeConfig = { sandbox, generation, jail: jailIn(folder) }
    const started = await Promise.allSettled([
      startRuntime(),
      startBridge(
        this.parts.bridge,
        bridgeConfig,
        bridgeEnd,
        { freezer: cgroups.guest.freezer, entry: cgroups.bridge.entry },
        network.path,
      ),
    ])
    for (const fd of [bridgeEnd, transportFd]) closeSync(fd)
    this.#namespaces.replenish()

    const processes = { runtime: identityOf(started[0], 'runtime'), bridge: identityOf(started[1], 'bridge') }
    const guest = { site, resources, pins, processes }
    writeNote(folder, { cgroup: cgroups.guest.location, guest })
    return new LocalGuest(guest, cgroups.guest, this.parts)
  }

  async adopt(wanted: Resident[]): Promise<Map<string, Guest>> {
    const sandboxes = new Map(wanted.map((resident) => [nameOf(resident), resident.sandbox]))
    const guests = new Map<string, Guest>()
    for (const name of await readdir(this.parts.folder)) {
      const folder = join(this.parts.folder, name)
      const [sandbox, note] = [sandboxes.get(name), await readNote(folder)]
      if (!sandbox || !note?.guest) await removeGuestFolder(folder)
      else {
        await removePartialSaves(folder)
        guests.set(sandbox, new LocalGuest(note.guest, new Cgroup(note.cgroup), this.parts))
      }
    }
    return guests
  }

  destroy(resident: Resident): Promise<void> {
    return removeGuestFolder(join(this.parts.folder, nameOf(resident)))
  }

  #currentPins(image: string): Pins {
    const { runtime, builds } = this.parts
    return {
      image,
      agent: builds.agent,
      runtime: { name: runtime.name, build: builds.runtime },
      cpuFeatures: this.#cpuFeatures.filter((feature) => INSTRUCTIONS.test(feature)),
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
