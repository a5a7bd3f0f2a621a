import { afterAll, describe, expect, test } from 'bun:test'
import { FileNotFoundError, type FilesystemEvent, InvalidArgumentError, TimeoutError } from 'e2b'
import { inParallel } from '../../src/common/in-parallel.ts'
import { limits } from '../../src/common/limits.ts'
import { failure, RawClient, sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })
const { files } = sandbox
const raw = new RawClient(server, sandbox)

/** Starts a watch, and returns how to take the events so far. */
type Watch = (path: string, recursive: boolean) => Promise<() => Promise<string[]>>

const streamed: Watch = async (path, recursive) => {
  const events: string[] = []
  await files.watchDir(path, ({ type, name }) => void events.push(`${type} ${name}`), { recursive, timeoutMs: 0 })
  return async () => events.splice(0)
}

const polled: Watch = async (path, recursive) => {
  const { body: watcher } = await raw.call('filesystem.Filesystem/CreateWatcher', { path, recursive })
  return async () => {
    const { body } = await raw.call('filesystem.Filesystem/GetWatcherEvents', watcher)
    return body.events.map(({ type, name }: FilesystemEvent) => `${type.slice(11).toLowerCase()} ${name}`)
  }
}

describe.each([
  ['streamed', streamed],
  ['polled', polled],
])('a %s watch', (_, watch) => {
  /** Watches a new folder. The result runs a step there, and gives the events that it caused. */
  async function watchNew(setUp: string, recursive: boolean) {
    const cwd = await sh(sandbox, `cd $(mktemp -d); mkdir marker; ${setUp}; pwd`)
    const take = await watch(cwd, recursive)
    return async (step: string | ((folder: string) => Promise<unknown>)) => {
      await (typeof step === 'string' ? sh(sandbox, step, { cwd }) : step(cwd))
      await files.remove(`${cwd}/marker`)
      await files.makeDir(`${cwd}/marker`)
      const events: string[] = []
      await until(async () => events.push(...(await take())) && events.includes('create marker'))
      return events.filter((event) => !event.endsWith(' marker'))
    }
  }

  test('tells each kind of change apart, and keeps to its own folder', async () => {
    const eventsOf = await watchNew('mkdir sub; touch a', false)
    expect(await eventsOf('echo >>a; chmod 600 a; mv a b; rm b; touch sub/unseen')).toEqual([
      'write a',
      'chmod a',
      'rename a',
      'create b',
      'remove b',
    ])
  })

  test('sees an upload as a create and a write, and nothing of its staging', async () => {
    const eventsOf = await watchNew(':', false)
    expect(await eventsOf((folder) => files.write(`${folder}/é`, 'x'))).toEqual(['create é', 'write é'])
  })

  test('reaches into new folders, however quickly they are filled', async () => {
    const eventsOf = await watchNew('mkdir old', true)
    expect(await eventsOf((folder) => files.write(`${folder}/old/a/b/file`, 'x'))).toEqual(
      expect.arrayContaining(['create old/a', 'create old/a/b', 'create old/a/b/file', 'write old/a/b/file']),
    )
    expect(await eventsOf('echo >>old/a/b/file')).toEqual(['write old/a/b/file'])
  })

  test('follows a renamed folder under its new name, and lets go of one that leaves', async () => {
    const eventsOf = await watchNew('mkdir -p a/deep; touch a/deep/file', true)
    expect(await eventsOf('mv a b')).toEqual(['rename a', 'create b'])
    expect(await eventsOf('echo >>b/deep/file')).toEqual(['write b/deep/file'])
    expect(await eventsOf('mv b $PWD.out; echo >>$PWD.out/deep/file')).toEqual(['rename b'])
    expect(await eventsOf('mv $PWD.out c')).toEqual(['create c'])
    expect(await eventsOf('echo >>c/deep/file')).toEqual(['write c/deep/file'])
  })

  test('outlives a removed folder, and watches its successor', async () => {
    const eventsOf = await watchNew('mkdir -p a/deep; touch a/deep/file', true)
    const removals = (await eventsOf('rm -r a')).filter((event) => event.startsWith('remove'))
    expect(removals).toEqual(['remove a/deep/file', 'remove a/deep', 'remove a'])
    await eventsOf('mkdir a')
    expect(await eventsOf('mkdir a/again')).toEqual(['create a/again'])
  })
})

test('a watch can describe the entry that each event is about', async () => {
  await files.makeDir('described')
  const events: FilesystemEvent[] = []
  await files.watchDir('described', (event) => void events.push(event), { includeEntry: true, timeoutMs: 0 })
  await files.write('described/file', '12345')
  expect((await until(() => events[0])).entry).toMatchObject({ path: '/home/user/described/file', size: 5 })
})

test('a watch ends with an error when its folder is removed, or its timeout passes', async () => {
  await files.makeDir('doomed')
  const [removed, timedOut] = [Promise.withResolvers<unknown>(), Promise.withResolvers<unknown>()]
  await files.watchDir('doomed', () => {}, { onExit: removed.resolve, timeoutMs: 0 })
  await files.watchDir('/tmp', () => {}, { onExit: timedOut.resolve, timeoutMs: 2000 })
  await files.remove('doomed')
  expect(`${await removed.promise}`).toContain('was removed while it was being watched')
  expect(await timedOut.promise).toBeInstanceOf(TimeoutError)
})

test('only a folder can be watched, and a stopped watcher is gone', async () => {
  expect(await failure(files.watchDir('missing', () => {}))).toBeInstanceOf(FileNotFoundError)
  expect(await failure(files.watchDir('/etc/passwd', () => {}))).toBeInstanceOf(InvalidArgumentError)
  const { body: watcher } = await raw.call('filesystem.Filesystem/CreateWatcher', { path: '/tmp' })
  expect((await raw.call('filesystem.Filesystem/RemoveWatcher', watcher)).status).toBe(200)
  expect((await raw.call('filesystem.Filesystem/GetWatcherEvents', watcher)).body.code).toBe('not_found')
})

test('polled watchers are refused past their limit, until one is stopped', async () => {
  const fresh = new RawClient(server, await server.create())
  const create = async () => (await fresh.call('filesystem.Filesystem/CreateWatcher', { path: '/tmp' })).body
  const first = await create()
  await inParallel(Array(limits.watchers - 1).keys(), 8, async () => expect(await create()).toHaveProperty('watcherId'))
  expect((await create()).code).toBe('resource_exhausted')
  await fresh.call('filesystem.Filesystem/RemoveWatcher', first)
  expect(await create()).toHaveProperty('watcherId')
})
