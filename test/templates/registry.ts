import { type ChildProcess, spawn } from 'node:child_process'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { BuildCache } from '../../src/cli/setup/build-cache.ts'
import { DEFAULT_CACHE_FOLDER } from '../../src/cli/setup/provision.ts'
import { run } from '../../src/common/run.ts'
import { bootstrap, DEBIAN_SUITE } from '../../src/images/debian.ts'
import { GUEST_LOADER } from '../../src/wire/guest-layout.ts'
import { until } from '../support/until.ts'
import { digestOf, imageOf, MANIFEST } from './images.ts'

/** Debian's docker-registry with its own libc. Installing the package would start a service. */
export async function registryCommand(): Promise<string[]> {
  using cache = await BuildCache.open(process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER, console.log)
  const digest = await cache.get(['test registry', DEBIAN_SUITE], async (folder, root) => {
    await bootstrap(root, ['--variant=extract', '--include=docker-registry'], () => {})
    const libraries = [GUEST_LOADER, 'libc.so.6'].map((name) => `${root}/usr/lib/x86_64-linux-gnu/${name}`)
    await run(['cp', '-L', `${root}/usr/bin/docker-registry`, ...libraries, folder])
  })
  const folder = cache.artifacts.folder(digest, 'registry')
  return [join(folder, GUEST_LOADER), '--library-path', folder, join(folder, 'docker-registry')]
}

/** One store of images: open at LOCAL, and behind a password at any other address that it is served on. */
export class Registry {
  static readonly LOCAL = '127.0.0.1:5000'
  static readonly credentials = { username: 'reader', password: "it's $(secret)" }
  readonly #processes: ChildProcess[] = []

  constructor(private readonly folder: string) {}

  async serve(addr: string): Promise<void> {
    const [config, path] = [join(this.folder, `${addr}.yml`), join(this.folder, 'passwords')]
    const { username, password } = Registry.credentials
    writeFileSync(path, `${username}:${Bun.password.hashSync(password, { algorithm: 'bcrypt', cost: 4 })}\n`)
    const auth = addr === Registry.LOCAL ? undefined : { htpasswd: { realm: 'test', path } }
    const storage = { filesystem: { rootdirectory: this.folder } }
    writeFileSync(config, JSON.stringify({ version: '0.1', http: { addr }, storage, auth }))
    const command = ['--pdeathsig=KILL', ...(await registryCommand()), 'serve', config]
    this.#processes.push(spawn('setpriv', command, { stdio: 'ignore' }))
    await until(() => fetch(`http://${addr}/v2/`).catch(() => undefined))
  }

  /** Returns the image's digest. */
  async push(name: string, layers: Buffer[], env: string[] = []): Promise<string> {
    const [{ manifest, blobs }, base] = [imageOf(layers, env), `http://${Registry.LOCAL}/v2/${name}`]
    const put = async (url: string, body: Buffer, type: string) => {
      const answer = await fetch(url, { method: 'PUT', body, headers: { 'content-type': type } })
      if (!answer.ok) throw new Error(`the registry answered ${answer.status}: ${await answer.text()}`)
    }
    for (const blob of blobs) {
      const { headers } = await fetch(`${base}/blobs/uploads/`, { method: 'POST' })
      await put(`${headers.get('location')}&digest=${digestOf(blob)}`, blob, 'application/octet-stream')
    }
    await put(`${base}/manifests/latest`, manifest, MANIFEST)
    return digestOf(manifest)
  }

  /** Has it serve other bytes under a blob's digest. */
  forge(blob: Buffer, instead: Buffer): void {
    const hex = digestOf(blob).slice('sha256:'.length)
    writeFileSync(join(this.folder, 'docker/registry/v2/blobs/sha256', hex.slice(0, 2), hex, 'data'), instead)
  }

  signal(name: NodeJS.Signals): void {
    for (const process of this.#processes) process.kill(name)
  }
}
