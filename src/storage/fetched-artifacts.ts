import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { inParallel } from '../common/in-parallel.ts'
import { Artifacts, digestOfFolder } from './artifacts.ts'
import type { Shelf } from './built-images.ts'
import { fingerprint } from './digest.ts'
import type { LocalCache } from './local-cache.ts'
import type { Pins } from './manifest.ts'
import type { PublishedArtifacts } from './published-artifacts.ts'

const artifactsIn = ({ image, agent, runtime }: Pins) => ({ image, agent, runtime: runtime.build })

/** Brings a worker the artifacts that its guests pin and its installation lacks, and keeps them while they are in use. */
export class FetchedArtifacts implements Shelf {
  readonly local: Artifacts
  /** How each copy's files looked when it was last found sound. */
  readonly #checked = new Map<string, string>()
  /** Launches that need the same one share a fetch, and so do not wait out its failure in turn. */
  readonly #underWay = new Map<string, Promise<void>>()

  constructor(
    private readonly installed: Artifacts,
    private readonly published: PublishedArtifacts,
    private readonly cache: LocalCache,
  ) {
    this.local = new Artifacts(cache.folder)
  }

  /** They stay until `release`, even if this fails. */
  async obtain(guest: string, pins: Pins): Promise<void> {
    this.cache.pin(guest, Object.values(artifactsIn(pins)))
    const lacking = Object.entries(artifactsIn(pins)).filter(([, digest]) => !this.installed.has(digest))
    await inParallel(lacking, lacking.length, ([what, digest]) =>
      this.#underWay.getOrInsertComputed(digest, () =>
        this.#obtain(digest, what).finally(() => this.#underWay.delete(digest)),
      ),
    )
  }

  /** For the guests of an earlier process, which have what they need. */
  adopt(guests: Map<string, Pins>): Promise<void> {
    for (const [guest, pins] of guests) this.cache.pin(guest, Object.values(artifactsIn(pins)))
    return this.cache.trim()
  }

  release(guest: string): Promise<void> {
    return this.cache.unpin(guest)
  }

  share(digest: string): Promise<void> {
    return this.published.publish(digest, this.local).finally(() => this.cache.admit(digest))
  }

  async remove(digest: string): Promise<void> {
    await Promise.all([this.published.remove(digest), this.cache.remove(digest)])
  }

  async #obtain(digest: string, what: string): Promise<void> {
    const folder = join(this.cache.folder, digest)
    const looks = () => String(readdirSync(folder).map((name) => fingerprint(join(folder, name))))
    const isSound =
      this.local.has(digest) && (this.#checked.get(digest) === looks() || (await digestOfFolder(folder)) === digest)
    if (!isSound) await this.published.fetch(digest, what, this.local)
    this.#checked.set(digest, looks())
    await this.cache.admit(digest)
  }
}
