import { realpathSync } from 'node:fs'
import { mkdtemp, rm, writeFile } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { checkBuildTools, meet, tool } from '../../../../src/cli/setup/requirements.ts'
import { run } from '../../../../src/common/run.ts'
import { bootstrap, DEBIAN_SUITE } from '../../../../src/images/debian.ts'
import { PROGRAMS_FOLDER } from '../programs.ts'

// Every step of deploy/Containerfile runs as written. Only the two images that it starts from are made here, so that
// the tests need no image registry.

const CHECKOUT = join(import.meta.dir, '../../../..')
const STORAGE = join(PROGRAMS_FOLDER, 'images')
const DEBIAN = `localhost/debian:${DEBIAN_SUITE}`
const NODE = `localhost/node:${DEBIAN_SUITE}`
const PAUSE = `localhost/pause:${DEBIAN_SUITE}`
const BERTH = 'localhost/berth:test'

/** What it mounts ends with it. */
const BUILDAH = ['unshare', '--mount', 'buildah', '--root', STORAGE, '--runroot', `${STORAGE}-run`]
const buildah = (...args: string[]) => run([...BUILDAH, '--storage-driver=overlay', ...args])
const build = (tag: string, ...args: string[]) =>
  buildah('build', '--isolation=chroot', '--pull-never', '--tag', tag, ...args)

/** Makes an image once, from the steps that `prepare` returns and the files that it puts in the folder. */
async function standIn(tag: string, prepare: (folder: string) => Promise<string[]>): Promise<void> {
  if (await buildah('inspect', '--type=image', tag).catch(() => false)) return
  console.log(`Making ${tag}, once`)
  const folder = await mkdtemp(join(tmpdir(), 'berth-image-'))
  try {
    await writeFile(join(folder, 'Containerfile'), (await prepare(folder)).join('\n'))
    await build(tag, folder)
  } finally {
    await rm(folder, { recursive: true })
  }
}

/** This machine's Node.js and npm, set to reach the registry as they do here. */
async function withNode(folder: string): Promise<string[]> {
  const [node, npm] = ['node', 'npm'].map((name) => realpathSync(Bun.which(name) ?? name)) as [string, string]
  const [registry] = await run(['npm', 'config', 'get', 'registry'])
  await run(['cp', '-aL', node, join(npm, '../..'), folder])
  const extraRoots = process.env.NODE_EXTRA_CA_CERTS
  await writeFile(join(folder, 'roots.pem'), extraRoots ? await Bun.file(extraRoots).text() : '')
  return [
    `FROM ${DEBIAN}`,
    'COPY . /opt/node',
    'RUN ln -s /opt/node/node /usr/bin/node && ln -s /opt/node/npm/bin/npm-cli.js /usr/bin/npm',
    `ENV NODE_EXTRA_CA_CERTS=/opt/node/roots.pem npm_config_registry=${registry}`,
  ]
}

/** Writes an OCI layout with Berth's image, tagged `test`, and one that holds a pod's namespaces, tagged `pause`. */
export async function buildImages(layout: string): Promise<void> {
  await meet([tool('buildah', 'buildah'), ...checkBuildTools()], console.log)
  await standIn(DEBIAN, async (folder) => {
    await bootstrap(join(folder, 'root.tar'), ['--variant=minbase'], () => {})
    return ['FROM scratch', 'ADD root.tar /']
  })
  await standIn(NODE, withNode)
  await standIn(PAUSE, async () => [`FROM ${DEBIAN}`, 'ENTRYPOINT ["/usr/bin/sleep", "infinity"]'])
  console.log('Building deploy/Containerfile')
  const bases = [`--build-arg=NODE_IMAGE=${NODE}`, `--build-arg=DEBIAN_IMAGE=${DEBIAN}`]
  await build(BERTH, '--layers', ...bases, '--file', join(CHECKOUT, 'deploy/Containerfile'), CHECKOUT)
  await buildah('push', '--disable-compression', BERTH, `oci:${layout}:test`)
  await buildah('push', '--disable-compression', PAUSE, `oci:${layout}:pause`)
}
