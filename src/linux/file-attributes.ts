import { check, cString, libc } from './libc.ts'

type Path = string | Buffer

/** Linux's own bound on a value, and on a list of names. */
const scratch = Buffer.allocUnsafe(64 * 1024)

/** The extended attributes whose names start so. A file system without them has none. Links are not followed. */
export function readAttributes(path: Path, prefix: string): [name: string, value: Buffer][] {
  const file = cString(path)
  const listed = Number(libc.llistxattr(file, scratch, scratch.length))
  if (listed <= 0) return []
  const names = scratch.toString('utf8', 0, listed - 1).split('\0')
  return names.flatMap((name) => {
    const length = name.startsWith(prefix) ? libc.lgetxattr(file, cString(name), scratch, scratch.length) : -1
    return length < 0 ? [] : [[name, Buffer.from(scratch.subarray(0, Number(length)))]]
  })
}

export function setAttribute(path: Path, name: string, value: Buffer): void {
  check(libc.lsetxattr(cString(path), cString(name), value, value.length, 0), `set ${name} on ${path}`)
}

export function removeAttribute(path: Path, name: string): void {
  check(libc.lremovexattr(cString(path), cString(name)), `remove ${name} from ${path}`)
}

export function makeNode(path: Path, mode: number, device: number): void {
  check(libc.mknod(cString(path), mode, device), `mknod ${path}`)
}

const AT_FDCWD = -100
const AT_SYMLINK_NOFOLLOW = 0x100
const BILLION = 1_000_000_000n

/** To the nanosecond, which `node:fs` cannot do. */
export function setModified(path: Path, nanoseconds: bigint): void {
  const fraction = ((nanoseconds % BILLION) + BILLION) % BILLION
  const time = [(nanoseconds - fraction) / BILLION, fraction]
  check(libc.utimensat(AT_FDCWD, cString(path), BigInt64Array.of(...time, ...time), AT_SYMLINK_NOFOLLOW), 'utimensat')
}
