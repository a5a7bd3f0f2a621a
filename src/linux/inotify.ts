import { check, cString, libc, O_CLOEXEC, O_NONBLOCK } from './libc.ts'

export const IN = {
  modify: 0x2,
  attributes: 0x4,
  movedFrom: 0x40,
  movedTo: 0x80,
  create: 0x100,
  delete: 0x200,
  deleteSelf: 0x400,
  overflow: 0x4000,
  ignored: 0x8000,
  onlyDirectory: 0x100_0000,
  isDirectory: 0x4000_0000,
} as const

export const openInotify = () => check(libc.inotify_init1(O_CLOEXEC | O_NONBLOCK), 'inotify_init')

export const addWatch = (fd: number, path: string, mask: number) =>
  check(libc.inotify_add_watch(fd, cString(path), mask), `watch ${path}`)

export function removeWatch(fd: number, watch: number): void {
  libc.inotify_rm_watch(fd, watch)
}

const HEADER_BYTES = 16

/** The events in one read, which never ends inside an event. */
export function* inotifyEvents(bytes: Buffer): Generator<{ watch: number; mask: number; name: string }> {
  for (let at = 0; at < bytes.length; ) {
    const end = at + HEADER_BYTES + bytes.readUInt32LE(at + 12)
    const name = bytes.toString('utf8', at + HEADER_BYTES, end).replace(/\0+$/, '')
    yield { watch: bytes.readInt32LE(at), mask: bytes.readUInt32LE(at + 4), name }
    at = end
  }
}
