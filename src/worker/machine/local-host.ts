import { randomUUID } from 'node:crypto'
import { mkdirSync, symlinkSync } from 'node:fs'
import { readdir, realpath } from 'node:fs/promises'
import { basename, join, relative } from 'node:path'
import { BerthError, messageOf } from '../../common/errors.ts'
import { MiB } from '../../common/limits.ts'
import type { Log } from '../../common/log.ts'
import type { Meter } from '../../common/meter.ts'
import { systemClock } from '../../linux/clock.ts'
import type { Pins } from '../../storage/manifest.ts'
import type { Blueprint, Launch, Offer, Resident, Warmth } from '../../wire/cluster-calls.ts'
import type { Guest, Host } from '../host.ts'
import { Pool, type Pooled, type PoolSettings } from '../pool.ts'
import { readNote, removeGuestFolder } from './guest-folder.ts'
import { GuestStarter, hasMemoryFor, type StarterParts } from './guest-starter.ts'
import { type LocalGuest, removePartialSaves } from './local-guest.ts'

interface LocalHostParts extends StarterParts {
  /** Holds a folder for each generation. For a guest that came from the pool, that is a link. */
  folder: string
  poolFolder: string
  pool: PoolSettings
  log: Log
  meter: Meter
}

const nameOf = ({ sandbox, generation }: Resident) => `${sandbox}.${generation}`

/** Runs guests on this machine. */
export class LocalHost implements Host {
  readonly offer: Offer
  readonly #starter: GuestStarter
  readonly #pool: Pool<Pooled & { guest: LocalGuest; folder: string }>

  #caCertificate: string | undefined

  constructor(private readonly parts: LocalHostParts) {
    for (const folder of [parts.folder, parts.poolFolder]) mkdirSync(folder, { recursive: true })
    this.#starter = new GuestStarter(parts)
    this.offer = this.#starter.offer
    this.#pool = new Pool(parts.pool, systemClock, (blueprint) => this.#warm(blueprint))
    parts.meter.gauge('pooled_guests', async () => [[{}, this.#pool.count]])
  }

  async start(launch: Launch): Promise<Guest> {
    const folder = join(this.parts.folder, nameOf(launch))
    const { image, resources, snapshot } = launch
    const pooled = launch.isFromTemplate && this.#pool.take({ image, resources, snapshot })
    this.parts.meter.count('launches_total', { source: pooled ? 'pool' : 'cold' })
    if (pooled) {
      try {
        symlinkSync(relative(this.parts.folder, pooled.folder), folder)
      } catch (error) {
        await pooled.destroy()
        throw error
      }
      pooled.guest.wake()
      return pooled.guest
    }
    const makeRoom = async () => {
      if (!hasMemoryFor(resources.memoryMiB * MiB)) await this.#pool.empty()
      if (!hasMemoryFor(0)) throw new BerthError('unavailable', 'the worker is out of memory')
    }
    const purpose = launch.isFromTemplate ? 'create' : 'other'
    return this.#pool.standAside(() => this.#starter.start(launch, folder, purpose, makeRoom))
  }

  keepWarm({ base, caCertificate }: Warmth): void {
    this.#caCertificate = caCertificate
    this.#pool.keep(base)
  }

  /** Ends the pool's guests. Sandboxes' guests stay. */
  close(): Promise<void> {
    return this.#pool.close()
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
        pins.set(await realpath(folder), note.guest.pins)
        guests.set(sandbox, this.#starter.guestOf({ ...note, guest: note.guest }))
      }
    }
    const poolFolder = await realpath(this.parts.poolFolder)
    for (const name of await readdir(poolFolder))
      if (!pins.has(join(poolFolder, name))) await removeGuestFolder(join(poolFolder, name))
    await this.parts.fetched?.adopt(new Map([...pins].map(([folder, pins]) => [basename(folder), pins])))
    return guests
  }

  destroy(resident: Resident): Promise<void> {
    return this.#remove(join(this.parts.folder, nameOf(resident)))
  }

  async #remove(folder: string): Promise<void> {
    const real = await removeGuestFolder(folder)
    await this.parts.fetched?.release(basename(real))
  }

  async #warm(blueprint: Blueprint) {
    const folder = join(this.parts.poolFolder, randomUUID().slice(-12))
    const destroy = () => this.#remove(folder).catch((err) => this.parts.log.error({ err }, 'clean-up failed'))
    try {
      const caCertificate = this.#caCertificate
      if (!caCertificate) throw new Error('the worker has no lease yet')
      if (!hasMemoryFor(2 * blueprint.resources.memoryMiB * MiB)) throw new Error('memory is short')
      const guest = await this.#starter.start(blueprint, folder, 'pool')
      const bytes = await guest.warmUp({ isRestored: Boolean(blueprint.snapshot?.memory), caCertificate })
      return { guest, folder, bytes, isAlive: () => guest.isWhole(), destroy }
    } catch (error) {
      this.parts.log.debug({ reason: messageOf(error) }, 'a guest for the pool did not start')
      await destroy()
      throw error
    }
  }
}
