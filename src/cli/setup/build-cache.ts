import { createHash } from 'node:crypto'
import { closeSync } from 'node:fs'
import { mkdir, mkdtemp, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { SECOND } from '../../common/limits.ts'
import { tryLock } from '../../linux/descriptors.ts'
import { Artifacts } from '../../storage/artifacts.ts'
import { readIfPresent, replaceFile } from '../../storage/durable-files.ts'
import type { PublishedArtifacts } from '../../storage/published-artifacts.ts'

const LOCK_POLL = 25
const WORTH_A_WORD = SECOND

type Build = (folder: string, scratch: string) => Promise<unknown>

const nameOf = (recipe: string[]) => createHash('sha256').update(JSON.stringify(recipe)).digest('hex')

/** What every installation on a machine can share, found again by the recipe that made it. One set-up has it at a time. */
export class BuildCache implements Disposable {
  readonly artifacts: Artifacts

  private constructor(
    private readonly folder: string,
    private readonly lock: number,
  ) {
    this.artifacts = new Artifacts(folder)
  }

  static async open(folder: string, say: (line: string) => void): Promise<BuildCache> {
    await mkdir(folder, { recursive: true, mode: 0o700 })
    for (let waited = 0; ; waited += LOCK_POLL) {
      const lock = tryLock(join(folder, 'lock'))
      if (lock !== undefined) {
        await removeUnfinished(folder)
        return new BuildCache(folder, lock)
      }
      if (waited === WORTH_A_WORD) say(`Waiting for another set-up to finish with ${folder}`)
      await sleep(LOCK_POLL)
    }
  }

  async get(recipe: string[], build: Build): Promise<string> {
    const index = join(this.folder, `recipe-${nameOf(recipe)}`)
    const known = (await readIfPresent(index))?.toString()
    if (known && this.artifacts.has(known)) return known
    const scratch = await mkdtemp(join(this.folder, 'berth-scratch-'))
    const digest = await this.artifacts
      .create((folder) => build(folder, join(scratch, 'root')))
      .finally(() => rm(scratch, { recursive: true, force: true }))
    await replaceFile(index, digest)
    return digest
  }

  /** For a recipe that gives other bytes each time: every worker on a bucket gets the first build to arrive there. */
  async getAgreed(published: PublishedArtifacts | undefined, what: string, recipe: string[], build: Build) {
    if (!published) return this.get(recipe, build)
    const digest = await published.agreeOn(nameOf(recipe), async () => {
      const ours = await this.get(recipe, build)
      await published.publish(ours, this.artifacts)
      return ours
    })
    if (!this.artifacts.has(digest)) await published.fetch(digest, what, this.artifacts)
    return digest
  }

  [Symbol.dispose](): void {
    closeSync(this.lock)
  }
}

/** Only names of exactly this form: the folder is the user's choice, and may hold other things. */
const UNFINISHED = /^(berth-scratch-\w{6}|partial-[0-9a-f-]{36})$/

/** Removes what an interrupted set-up left. Its tools may still be writing there; the next set-up then gets the rest. */
export async function removeUnfinished(folder: string): Promise<void> {
  for (const name of await readdir(folder).catch(() => [])) {
    if (UNFINISHED.test(name)) await rm(join(folder, name), { recursive: true, force: true }).catch(() => {})
  }
}
