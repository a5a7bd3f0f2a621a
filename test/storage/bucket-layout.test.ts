import { afterAll, expect, test } from 'bun:test'
import { readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { BerthError } from '../../src/common/errors.ts'
import { KiB, MiB } from '../../src/common/limits.ts'
import { BucketLayout } from '../../src/storage/bucket-layout.ts'
import { LocalCache } from '../../src/storage/local-cache.ts'
import { SnapshotStore } from '../../src/storage/snapshot-store.ts'
import { seededBytes } from '../support/seeded.ts'
import { MemoryBlobs } from './memory-blobs.ts'
import { flipped, hashed, Scratch, savesOf } from './subject.ts'

const scratch = new Scratch()
afterAll(() => scratch[Symbol.dispose]())

type Contents = Map<string, Buffer>
const noCache = new LocalCache(scratch.folder(), 0)

function worker(contents: Contents, turn?: (request: string) => unknown, cache = noCache) {
  const store = new SnapshotStore(new BucketLayout(new MemoryBlobs(contents, turn), cache))
  return { store, ...savesOf(store, scratch) }
}
type Worker = ReturnType<typeof worker>

const kept = seededBytes('kept', KiB)
const filesOf = (id: string) => ({ kept, changed: seededBytes(id, 100) })
const save = (worker: Worker, id: string, previous?: string) => worker.save(id, filesOf(id), previous)

/** The snapshots load exactly; and once the sweep has dropped all, the bucket is empty. */
async function expectOnly(contents: Contents, ...snapshots: { id: string; digest: string }[]): Promise<void> {
  const { store, load } = worker(contents)
  for (const id of await store.list()) if (!snapshots.some((snapshot) => snapshot.id === id)) await store.drop(id)
  for (const snapshot of snapshots) expect(await load(snapshot)).toEqual(hashed(filesOf(snapshot.id)))
  for (const { id } of snapshots) await store.drop(id)
  expect([...contents.keys()]).toEqual([])
}

/** With `b` saved on top of `a`, runs `work` once for each of its requests, doing `interruption` just before that one. */
async function atEveryRequest<T>(
  work: (worker: Worker) => Promise<T>,
  interruption: (other: Worker) => unknown,
  check: (contents: Contents, outcome: T | undefined, b: { id: string; digest: string }) => Promise<void>,
): Promise<void> {
  const before: Contents = new Map()
  await save(worker(before), 'a')
  const b = await save(worker(before), 'b', 'a')
  for (let at = 0, requests = Infinity; at < requests; at++) {
    const contents = new Map(before)
    let interrupted: Promise<unknown> | undefined
    requests = 0
    const turn = () => {
      if (requests++ === at) interrupted = Promise.try(interruption, worker(contents))
      return interrupted
    }
    await check(contents, await work(worker(contents, turn)).catch(() => undefined), b)
    // Work that was cut short may have more requests to come.
    if (interrupted) requests = Infinity
  }
}

const dropBoth = async ({ store }: Worker) => {
  for (const id of ['a', 'b']) await store.drop(id)
}
const outage = () => Promise.reject(new BerthError('unavailable', 'the bucket is away'))

test.each(['a', 'b'])('a save on top of %s is whole, whenever the earlier snapshots are dropped', (previous) =>
  atEveryRequest(
    (worker) => save(worker, 'c', previous),
    dropBoth,
    (contents, c) => expectOnly(contents, c ?? { id: 'c', digest: 'none' }),
  ),
)

test('a save is whole, at whatever point in the dropping of the earlier snapshots it runs', async () => {
  const saves: ReturnType<typeof save>[] = []
  await atEveryRequest(
    dropBoth,
    (other) => saves[saves.push(save(other, 'c', 'b')) - 1],
    async (contents) => expectOnly(contents, ...(await Promise.all(saves.splice(0)))),
  )
})

test('a hold that comes after the last look for holds is not relied on', async () => {
  const contents: Contents = new Map()
  await save(worker(contents), 'a')
  const [hasRead, isTooLate] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()]
  const saver = worker(contents, (request) => {
    if (!request.startsWith('put')) return undefined
    hasRead.resolve()
    return isTooLate.promise
  })
  const saving = save(saver, 'b', 'a')
  const dropper = worker(contents, (request) => {
    if (!request.startsWith('remove packs')) return undefined
    isTooLate.resolve()
    return saving
  })
  await hasRead.promise
  await dropper.store.drop('a')
  await expectOnly(contents, await saving)
})

test.each([
  ['a', 'b'],
  ['b', 'a'],
])('a shared pack goes, whenever in the dropping of %s another worker drops %s', (one, other) =>
  atEveryRequest(
    ({ store }) => store.drop(one),
    ({ store }) => store.drop(other),
    (contents) => expectOnly(contents),
  ),
)

test('a snapshot that is dropped while it is being saved leaves nothing that the sweep cannot find', () =>
  atEveryRequest(
    (worker) => save(worker, 'c', 'b'),
    ({ store }) => store.drop('c'),
    (contents, _, b) => expectOnly(contents, b),
  ))

test('a save that an outage cuts short hurts nothing, and can be made again', () =>
  atEveryRequest(
    (worker) => save(worker, 'c', 'b'),
    outage,
    async (contents, _, b) => {
      await expectOnly(new Map(contents), b)
      await expectOnly(contents, await save(worker(contents), 'c', 'b'))
    },
  ))

test('a drop that an outage cuts short is finished by the next sweep', () =>
  atEveryRequest(dropBoth, outage, (contents) => expectOnly(contents)))

test('a large snapshot takes a request for every 8 MiB, and the next sends only what changed', async () => {
  const [contents, requests] = [new Map() as Contents, [] as string[]]
  const { save, load } = worker(contents, (request) => requests.push(request))
  const stored = () => [...contents.values()].reduce((sum, { length }) => sum + length, 0)
  const pages = seededBytes(1, 32 * MiB)
  await save('a', { pages })
  expect(requests.length).toBeLessThanOrEqual(4 + 5)

  const [before, changed] = [stored(), { pages: flipped(pages, 10 * MiB) }]
  requests.length = 0
  const second = await save('b', changed, 'a')
  expect(stored() - before).toBeLessThan(3 * MiB)
  expect(requests.filter((request) => /^(put|get) packs/.test(request))).toHaveLength(1)
  expect(await load(second)).toEqual(hashed(changed))
})

test('a cached pack saves a fetch, and a damaged one is fetched again', async () => {
  const fetches: string[] = []
  const cache = new LocalCache(scratch.folder(), MiB)
  const subject = worker(new Map(), (request) => request.startsWith('get packs') && fetches.push(request), cache)
  const snapshot = await save(subject, 'a')
  const fetchesToLoad = async () => {
    expect(await subject.load(snapshot)).toEqual(hashed(filesOf('a')))
    return fetches.splice(0).length
  }
  expect(await fetchesToLoad()).toBe(0)
  const copy = join(cache.folder, readdirSync(cache.folder)[0] as string)
  writeFileSync(copy, flipped(readFileSync(copy), 500))
  expect([await fetchesToLoad(), await fetchesToLoad()]).toEqual([1, 0])

  await subject.store.drop('a')
  expect(readdirSync(cache.folder)).toEqual([])
})
