import { constants } from 'node:fs'
import { basename } from 'node:path'
import { z } from 'zod'
import { Entry, FileEvent, WatcherCreated } from '../../../wire/guest-messages.ts'
import { readToEnd } from '../../../wire/stream.ts'
import { withoutNul } from '../requests.ts'
import { type Method, serverStreaming, unary, userOf } from './connect.ts'
import { checked, type Exchange, messageIn } from './exchange.ts'

// E2B's `filesystem.Filesystem` service, in the JSON form of its messages.

const path = withoutNul.default('')
const AtPath = z.object({ path })
const Watch = z.object({ path, recursive: z.boolean().default(false), includeEntry: z.boolean().default(false) })
const Watcher = z.object({ watcherId: z.string() })

const fileTypes = { file: 'FILE_TYPE_FILE', directory: 'FILE_TYPE_DIRECTORY', other: 'FILE_TYPE_UNSPECIFIED' }
const { S_IFMT, S_IFDIR, S_IFLNK, S_IFIFO, S_IFSOCK, S_IFCHR, S_IFBLK } = constants
/** As Go prints a mode. */
const typeLetters = { [S_IFDIR]: 'd', [S_IFLNK]: 'L', [S_IFIFO]: 'p', [S_IFSOCK]: 'S', [S_IFCHR]: 'Dc', [S_IFBLK]: 'D' }
/** The years that a protobuf timestamp can hold. */
const [EARLIEST, LATEST] = [Date.parse('0001-01-01T00:00:00Z'), Date.parse('9999-12-31T23:59:59Z')]

const permissionsOf = (mode: number) =>
  (typeLetters[mode & S_IFMT] ?? '-') + 'rwxrwxrwx'.replace(/./g, (letter, at) => (mode & (0o400 >> at) ? letter : '-'))

export function entryView(entry: Entry) {
  const isSymlink = entry.target !== undefined
  return {
    name: basename(entry.path) || '/',
    path: entry.path,
    // Clients leave out entries of no type, and a dangling link must not vanish from a listing.
    type: isSymlink && entry.type === 'other' ? 'FILE_TYPE_SYMLINK' : fileTypes[entry.type],
    size: String(entry.size),
    mode: (entry.targetMode ?? entry.mode) & 0o777,
    permissions: permissionsOf(entry.mode),
    owner: entry.owner,
    group: entry.group,
    modifiedTime: new Date(Math.min(Math.max(entry.modified, EARLIEST), LATEST)),
    symlinkTarget: entry.target,
    isSymlink: isSymlink || undefined,
    metadata: entry.metadata,
  }
}

const eventView = ({ name, type, entry }: FileEvent) => ({
  name,
  type: `EVENT_TYPE_${type.toUpperCase()}`,
  entry: entry && entryView(entry),
})

const withEntry = (result: unknown) => ({ entry: entryView(checked(Entry, result)) })
const asUser = <T>(request: T, exchange: Exchange) => ({ ...request, user: userOf(exchange) })

export const filesystemService: Record<string, Method> = {
  Stat: unary('stat', AtPath, (request, exchange) => exchange.ask('stat', asUser(request, exchange)).then(withEntry)),

  MakeDir: unary('makeDirectory', AtPath, (request, exchange) =>
    exchange.ask('makeDirectory', asUser(request, exchange)).then(withEntry),
  ),

  Move: unary('move', z.object({ source: withoutNul.min(1), destination: withoutNul.min(1) }), (request, exchange) =>
    exchange.ask('move', asUser({ path: request.source, to: request.destination }, exchange)).then(withEntry),
  ),

  Remove: unary('remove', AtPath, (request, exchange) =>
    exchange.ask('remove', asUser(request, exchange)).then(() => ({})),
  ),

  ListDir: unary('listDirectory', z.object({ path, depth: z.uint32().default(1) }), async (request, exchange) => ({
    entries: (await exchange.collect(exchange.open('listDirectory', asUser(request, exchange)), Entry)).map(entryView),
  })),

  WatchDir: serverStreaming('watch', Watch, async (request, exchange, answer) => {
    const operation = exchange.open('watch', asUser(request, exchange))
    answer.enforceTimeout(operation)
    await operation.next()
    await answer.send({ start: {} })
    answer.keepAlive({ keepalive: {} })
    await readToEnd(operation, (record) => answer.send({ filesystem: eventView(messageIn(FileEvent, record)) }))
  }),

  CreateWatcher: unary('createWatcher', Watch, async (request, exchange) => ({
    watcherId: checked(WatcherCreated, await exchange.ask('createWatcher', asUser(request, exchange))).id,
  })),

  GetWatcherEvents: unary('drainWatcher', Watcher, async ({ watcherId }, exchange) => ({
    events: (await exchange.collect(exchange.open('drainWatcher', { id: watcherId }), FileEvent)).map(eventView),
  })),

  RemoveWatcher: unary('removeWatcher', Watcher, ({ watcherId }, exchange) =>
    exchange.ask('removeWatcher', { id: watcherId }).then(() => ({})),
  ),
}
