import { afterAll, beforeAll, describe, expect, test } from 'bun:test'
import { randomUUID } from 'node:crypto'
import { appendFileSync, copyFileSync, readdirSync, rmSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { MiB } from '../../src/common/limits.ts'
import type { Bucket } from '../../src/storage/bucket.ts'
import { LocalCache } from '../../src/storage/local-cache.ts'
import { s3Settings } from '../../src/storage/s3-settings.ts'
import { storeInBucket } from '../../src/storage/store.ts'
import { storeSuite } from '../storage/store-suite.ts'
import { keysUnder, Scratch } from '../storage/subject.ts'
import { berth, expectMistake } from '../support/cli.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'
import { S3Server } from './support/s3.ts'
import { Tap } from './support/tap.ts'

const s3 = new S3Server()
const scratch = new Scratch()
beforeAll(() => s3.start())
afterAll(async () => {
  scratch[Symbol.dispose]()
  await s3.close()
})

async function keysOfSnapshots(bucket: Bucket): Promise<string[]> {
  const depths = Object.entries({ snapshots: 1, manifests: 1, packs: 2, holds: 3 })
  return (await Promise.all(depths.map(([folder, depth]) => keysUnder(bucket, folder, depth)))).flat()
}

describe('the store', () =>
  storeSuite((scratch) => {
    const name = `${s3.store}/${randomUUID()}`
    const bucket = s3.bucket(name)
    const noCache = new LocalCache(scratch.folder(), 0)
    return {
      store: storeInBucket({ artifacts: scratch.folder() }, s3Settings(name, s3.env), noCache),
      partsOf: async (id) => ({ manifest: `manifests/${id}`, data: await keysUnder(bucket, `packs/${id}`, 1) }),
      async damage(key, change) {
        const bytes = change((await bucket.get(key)) as Buffer)
        await (bytes ? bucket.put(key, bytes) : bucket.remove(key))
      },
      async usage() {
        const blobs = await Promise.all((await keysOfSnapshots(bucket)).map((key) => bucket.get(key)))
        return { objects: blobs.length, bytes: blobs.reduce((sum, blob) => sum + (blob?.length ?? 0), 0) }
      },
    }
  }))

test.each([
  [
    'a wrong secret',
    s3.store,
    { AWS_SECRET_ACCESS_KEY: 'wrong' },
    'SignatureDoesNotMatch; check AWS_SECRET_ACCESS_KEY',
  ],
  ['an unknown key', s3.store, { AWS_ACCESS_KEY_ID: 'unknown' }, 'InvalidAccessKeyId; check AWS_ACCESS_KEY_ID'],
  ['no key', s3.store, { AWS_ACCESS_KEY_ID: '' }, 'the store s3://berth needs AWS_ACCESS_KEY_ID'],
  [
    'a missing bucket',
    's3://absent',
    {},
    `the store s3://absent at ${s3.env.AWS_ENDPOINT_URL} answered 404 NoSuchBucket`,
  ],
  ['no server', s3.store, { AWS_ENDPOINT_URL: 'http://127.0.0.1:1' }, 'at http://127.0.0.1:1 cannot be reached'],
])('with %s, Berth does not start and says why', (_, store, mistake, message) => {
  const env = { ...process.env, ...s3.env, ...mistake }
  return expectMistake(berth(['up', '--data-dir', scratch.folder(), '--port', '0', '--store', store], { env }), message)
})

describe('sandboxes', () => {
  const CACHE_MIB = 20
  const BALLAST = 32 * MiB
  const store = `${s3.store}/sandboxes`
  const flags = ['--store', store, '--store-cache-mib', String(CACHE_MIB)]
  const server = new Server([...flags])
  const tap = new Tap(Number(new URL(s3.env.AWS_ENDPOINT_URL).port))

  beforeAll(async () => {
    Object.assign(server.env, s3.env, { AWS_ENDPOINT_URL: await tap.listen() })
    await server.start()
  })
  afterAll(() => server.close())

  const inData = (pattern: string) => [...new Bun.Glob(pattern).scanSync({ cwd: server.dataDir, absolute: true })]
  const emptyCaches = () => Promise.all(inData('workers/*/cache/*').map((path) => Bun.file(path).delete()))
  const call = ({ sandbox }: Witness, what: 'pause' | 'connect' | 'move') =>
    server.api(
      'POST',
      `${what === 'move' ? '/berth/v1' : ''}/sandboxes/${sandbox.sandboxId}/${what}`,
      what === 'connect' ? { timeout: 3600 } : {},
    )

  /** Larger than a worker's cache. */
  async function largeSandbox() {
    const witness = await Witness.start(await server.create({ timeoutMs: 3_600_000 }))
    const { commands } = witness.sandbox
    await commands.run(`head -c ${BALLAST} /dev/urandom >ballast && sha256sum ballast >sum`)
    return Object.assign(witness, {
      async expectWhole() {
        await witness.sandbox.connect({ timeoutMs: 3_600_000 })
        await witness.step()
        expect((await commands.run('sha256sum -c sum')).stdout).toBe('ballast: OK\n')
      },
      [Symbol.asyncDispose]: async () => void (await witness.sandbox.kill()),
    })
  }

  test('pause, resume and move go through the bucket, within the bound of the caches, and leave nothing', async () => {
    {
      await using witness = await largeSandbox()
      expect(await tap.bytesDuring(() => witness.sandbox.pause())).toBeGreaterThan(BALLAST)
      await emptyCaches()
      expect(await tap.bytesDuring(() => witness.expectWhole())).toBeGreaterThan(BALLAST)
      await emptyCaches()
      await server.move(witness.sandbox)
      await witness.expectWhole()
      expect(await tap.bytesDuring(() => witness.sandbox.pause())).toBeLessThan(BALLAST)

      expect(readdirSync(join(server.dataDir, 'snapshots'))).toEqual([])
      const cached = ['w1', 'w2'].map((worker) =>
        inData(`workers/${worker}/cache/**`).reduce((sum, path) => sum + statSync(path).size, 0),
      )
      expect(Math.max(...cached)).toBeWithin(MiB, CACHE_MIB * MiB + 1)
    }
    await until(async () => (await keysOfSnapshots(s3.bucket(store))).length === 0)
  })

  test("a user's snapshot outlives its sandbox, and starts others on either worker", async () => {
    const witness = await largeSandbox()
    await witness.sandbox.pause()
    await witness.expectWhole()
    const { snapshotId } = await witness.sandbox.createSnapshot()
    await witness.sandbox.kill()
    await until(async () => (await s3.bucket(store).list('snapshots')).length === 1)
    await emptyCaches()
    const copies = await Promise.all([1, 2].map(() => server.create({ template: snapshotId })))
    for (const copy of copies) {
      await new Witness(copy, witness.count).step()
      await copy.kill()
    }
    expect((await server.api('DELETE', `/templates/${snapshotId}`)).status).toBe(204)
  })

  const stop = async () => {
    await s3.stop()
    return () => s3.start()
  }
  const hang = () => s3.hang()[Symbol.dispose]

  test.each([
    ['stops', stop],
    ['hangs', hang],
  ])(
    'if S3 %s in a pause, resume or move, they and later ones can be retried, and nothing is lost',
    async (_, fail) => {
      await using pausing = await largeSandbox()
      await using resuming = await largeSandbox()
      await using moving = await largeSandbox()
      await resuming.sandbox.pause()
      await emptyCaches()
      const tryAll = () => Promise.all([call(pausing, 'pause'), call(resuming, 'connect'), call(moving, 'move')])
      const outage = tap.after(4 * MiB, async () => fail())
      try {
        for (const { status, body } of [...(await tryAll()), ...(await tryAll())]) {
          expect([status, body.message]).toEqual([503, expect.stringContaining(`the store ${store} at`)])
        }
        for (const witness of [pausing, moving]) await witness.step()
      } finally {
        await (await outage)()
      }
      expect((await tryAll()).map(({ status }) => status)).toEqual([204, 201, 200])
      for (const witness of [pausing, resuming, moving]) await witness.expectWhole()
    },
  )

  test('a new machine builds nothing, and fetches and keeps the runtime that a sandbox pins', async () => {
    const restart = async (...more: string[]) => {
      expect(await server.stop()).toBe(0)
      for (const folder of ['artifacts', 'workers/w1/cache', 'workers/w2/cache'])
        rmSync(join(server.dataDir, folder), { recursive: true })
      server.flags.splice(0, Infinity, ...flags, ...more)
      await server.start()
    }
    const [images, otherRunsc] = [inData('artifacts/*/*.erofs'), join(scratch.folder(), 'runsc')]
    copyFileSync(inData('artifacts/*/runsc')[0] as string, otherRunsc)
    appendFileSync(otherRunsc, 'another build')
    // With no network and an empty cache folder, the bucket is the only source.
    const cacheDir = ['--cache-dir', scratch.folder()]
    await restart(...cacheDir, '--runsc', otherRunsc)
    expect([images.length, inData('artifacts/*/*.erofs')]).toEqual([1, images])

    const fetched = () => inData('workers/*/cache/*/runsc').map((path) => statSync(path).size)
    {
      await using witness = await largeSandbox()
      await restart(...cacheDir)
      await witness.expectWhole()
      await server.move(witness.sandbox)
      await witness.expectWhole()
      // It is over the bound, so only the worker that runs it keeps it.
      await until(() => fetched().length === 1)
      expect(fetched()).toEqual([statSync(otherRunsc).size])
    }
    await until(() => fetched().length === 0)
  })
})
