import { createHash } from 'node:crypto'
import { closeSync, existsSync, mkdirSync, readdirSync, statSync, utimesSync } from 'node:fs'
import { mkdir, rename } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { BerthError, messageOf } from '../../common/errors.ts'
import { tryLock } from '../../linux/descriptors.ts'
import { kernelBoot } from '../../linux/process-identity.ts'
import type { Runtime } from '../../runtimes/runtime.ts'
import type { Artifacts } from '../../storage/artifacts.ts'
import type { Pins } from '../../storage/manifest.ts'
import type { Resources } from '../../wire/cluster-calls.ts'
import { killProcess, removeGuestFolder } from './guest-folder.ts'
import { NetworkNamespace } from './network-namespace.ts'
import { RuntimeLaunch } from './runtime-launch.ts'

const KEPT = 16
const UNFINISHED = 'booting'
const LOCK_POLL = 20
const LAST_WORDS_MS = 200

/**
 * For each template and size, a virtual machine saved as soon as its agent was up: before it had a root, an identity
 * or any input. Creating a sandbox restores that. It is only a cache, which a machine's workers share.
 */
export class BootSnapshots {
  constructor(
    private readonly folder: string,
    private readonly parts: { artifacts: Artifacts; bootMs: number },
  ) {}

  async get(runtime: Runtime, pins: Pins, resources: Resources): Promise<string> {
    // They are not synced, so none is trusted past a restart of the machine.
    const key = createHash('sha256')
      .update(JSON.stringify([kernelBoot(), pins, resources]))
      .digest('hex')
    const saved = join(this.folder, key)
    if (!existsSync(saved)) {
      using _ = await this.#lock()
      if (!existsSync(saved)) await this.#make(runtime, pins, resources, saved)
      await this.#trim()
    }
    utimesSync(saved, new Date(), new Date())
    return saved
  }

  /** Removes what a worker left that died in mid-boot. If another is booting now, it has done that already. */
  async tidy(): Promise<void> {
    using lock = this.#tryLock()
    if (lock) await this.abandonBoot()
  }

  async abandonBoot(): Promise<void> {
    await removeGuestFolder(join(this.folder, UNFINISHED))
  }

  async #make(runtime: Runtime, pins: Pins, resources: Resources, saved: string): Promise<void> {
    const folder = join(this.folder, UNFINISHED)
    await this.abandonBoot()
    const launch = new RuntimeLaunch({ ...this.parts, runtime }, folder, pins, resources)
    try {
      await launch.prepare()
      using network = await NetworkNamespace.create('tap')
      const guest = { ...launch.site, process: await launch.start({ networkPath: network.path }) }
      const transport = await runtime.dial?.(guest, this.parts.bootMs).catch(async (error) => {
        killProcess(guest.process)
        await sleep(LAST_WORDS_MS)
        const said = runtime.lastWords(guest)
        const why = `${messageOf(error)}; ${said ? `its last words were: ${said}` : 'its kernel said nothing'}`
        throw new BerthError('unavailable', `the guest did not boot: ${why}`)
      })
      if (transport !== undefined) closeSync(transport)
      await mkdir(join(folder, 'saved'))
      await runtime.checkpoint(guest, join(folder, 'saved'))
      await rename(join(folder, 'saved'), saved)
    } finally {
      await this.abandonBoot()
    }
  }

  /** Machines that were restored from one have their own links to its files. */
  async #trim(): Promise<void> {
    const usedAt = (path: string) => statSync(path).mtimeMs
    const paths = readdirSync(this.folder).flatMap((name) => (name === 'lock' ? [] : join(this.folder, name)))
    for (const path of paths.sort((a, b) => usedAt(b) - usedAt(a)).slice(KEPT)) {
      // It goes all at once, as whatever has its name is taken to be whole.
      await rename(path, join(this.folder, UNFINISHED))
      await this.abandonBoot()
    }
  }

  async #lock(): Promise<Disposable> {
    for (; ; await sleep(LOCK_POLL)) {
      const lock = this.#tryLock()
      if (lock) return lock
    }
  }

  #tryLock(): Disposable | undefined {
    mkdirSync(this.folder, { recursive: true, mode: 0o700 })
    const fd = tryLock(join(this.folder, 'lock'))
    return fd === undefined ? undefined : { [Symbol.dispose]: () => closeSync(fd) }
  }
}
