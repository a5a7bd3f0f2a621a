import { createHash } from 'node:crypto'
import { readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { BuildCache } from '../../src/cli/setup/build-cache.ts'
import { DEFAULT_CACHE_FOLDER } from '../../src/cli/setup/provision.ts'
import { run } from '../../src/common/run.ts'
import { bootstrap, DEBIAN_SUITE } from '../../src/images/debian.ts'

const ROOTS = {
  debian: (root: string) => bootstrap(root, ['--variant=essential'], () => {}),
  async busybox(root: string) {
    await bootstrap(`${root}-package`, ['--variant=extract', '--include=busybox-static'], () => {})
    await run(['install', '-D', `${root}-package/usr/bin/busybox`, `${root}/bin/busybox`])
    const applets = (await Bun.$`${root}/bin/busybox --list`.text()).trim().split('\n')
    for (const name of applets) if (name !== 'busybox') symlinkSync('busybox', `${root}/bin/${name}`)
  },
}

/** A root file system as a compressed layer. It is made once, which needs Debian's packages. */
export function cacheRootLayer(cache: BuildCache, name: keyof typeof ROOTS): Promise<string> {
  return cache.get(['test layer', DEBIAN_SUITE, name], async (folder, root) => {
    await ROOTS[name](root)
    await run(['tar', '-czf', join(folder, 'layer.tgz'), '--exclude=./dev/*', '-C', root, '.'])
  })
}

export async function rootLayer(name: keyof typeof ROOTS): Promise<Buffer> {
  using cache = await BuildCache.open(process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER, console.log)
  return readFileSync(join(cache.artifacts.folder(await cacheRootLayer(cache, name), 'layer'), 'layer.tgz'))
}

interface Member {
  name: string
  content?: string | Buffer
  link?: string
}

/** A tar archive with whatever names it is given, which a tool would tidy. */
export function tarOf(members: Member[]): Buffer {
  const blocks = members.flatMap(({ name, content = '', link }) => {
    const [header, bytes] = [Buffer.alloc(512), Buffer.from(content)]
    const fields = { 0: name, 100: '0000644', 108: '0', 116: '0', 124: bytes.length.toString(8), 136: '0' }
    const rest = { 148: ' '.repeat(8), 156: link ? '2' : '0', 157: link ?? '', 257: 'ustar\x0000' }
    for (const [at, text] of Object.entries({ ...fields, ...rest })) header.write(text, Number(at))
    header.write(
      `${header
        .reduce((sum, byte) => sum + byte)
        .toString(8)
        .padStart(6, '0')}\0`,
      148,
    )
    return [header, bytes, Buffer.alloc(-bytes.length & 511)]
  })
  return Buffer.concat([...blocks, Buffer.alloc(1024)])
}

export const layerOf = (members: Member[]) => Buffer.from(Bun.gzipSync(new Uint8Array(tarOf(members))))
export const digestOf = (bytes: Uint8Array) => `sha256:${createHash('sha256').update(bytes).digest('hex')}`

export const MANIFEST = 'application/vnd.oci.image.manifest.v1+json'
const json = (value: object) => Buffer.from(JSON.stringify(value))
const descriptorOf = (bytes: Buffer, mediaType: string) => ({ mediaType, digest: digestOf(bytes), size: bytes.length })

export function imageOf(layers: Buffer[], env: string[] = []) {
  const diff_ids = layers.map((layer) => digestOf(Bun.gunzipSync(new Uint8Array(layer))))
  const config = json({
    architecture: 'amd64',
    os: 'linux',
    config: { Env: env },
    rootfs: { type: 'layers', diff_ids },
  })
  const manifest = json({
    schemaVersion: 2,
    mediaType: MANIFEST,
    config: descriptorOf(config, 'application/vnd.oci.image.config.v1+json'),
    layers: layers.map((layer) => descriptorOf(layer, 'application/vnd.oci.image.layer.v1.tar+gzip')),
  })
  return { manifest, blobs: [config, ...layers] }
}

/** As `podman save --format oci-archive` would write it. */
export function imageArchive(layers: Buffer[]): Buffer {
  const { manifest, blobs } = imageOf(layers)
  return tarOf([
    { name: 'oci-layout', content: json({ imageLayoutVersion: '1.0.0' }) },
    { name: 'index.json', content: json({ schemaVersion: 2, manifests: [descriptorOf(manifest, MANIFEST)] }) },
    ...[manifest, ...blobs].map((content) => ({ name: `blobs/${digestOf(content).replace(':', '/')}`, content })),
  ])
}
