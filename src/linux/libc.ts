import { dlopen, FFIType, type Pointer, read } from 'bun:ffi'

const { i32: int, i64_fast: size, ptr: pointer } = FFIType

export const { symbols: libc } = dlopen('libc.so.6', {
  __errno_location: { args: [], returns: pointer },
  syscall: { args: [size, size, size, size], returns: size },
  clock_gettime: { args: [int, pointer], returns: int },
  clock_settime: { args: [int, pointer], returns: int },
  lseek: { args: [int, size, int], returns: size },
  flock: { args: [int, int], returns: int },
  socket: { args: [int, int, int], returns: int },
  socketpair: { args: [int, int, int, pointer], returns: int },
  getsockopt: { args: [int, int, int, pointer, pointer], returns: int },
  setsockopt: { args: [int, int, int, pointer, int], returns: int },
  shutdown: { args: [int, int], returns: int },
  bind: { args: [int, pointer, int], returns: int },
  connect: { args: [int, pointer, int], returns: int },
  listen: { args: [int, int], returns: int },
  accept4: { args: [int, pointer, pointer, int], returns: int },
  sendmsg: { args: [int, pointer, int], returns: size },
  recvmsg: { args: [int, pointer, int], returns: size },
  read: { args: [int, pointer, size], returns: size },
  write: { args: [int, pointer, size], returns: size },
  pipe2: { args: [pointer, int], returns: int },
  fcntl: { args: [int, int, int], returns: int },
  ioctl: { args: [int, size, pointer], returns: int },
  dup3: { args: [int, int, int], returns: int },
  eventfd: { args: [int, int], returns: int },
  epoll_create1: { args: [int], returns: int },
  epoll_ctl: { args: [int, int, int, pointer], returns: int },
  epoll_wait: { args: [int, pointer, int, int], returns: int },
  inotify_init1: { args: [int], returns: int },
  inotify_add_watch: { args: [int, pointer, int], returns: int },
  inotify_rm_watch: { args: [int, int], returns: int },
  llistxattr: { args: [pointer, pointer, size], returns: size },
  lgetxattr: { args: [pointer, pointer, pointer, size], returns: size },
  lsetxattr: { args: [pointer, pointer, pointer, size, int], returns: int },
  lremovexattr: { args: [pointer, pointer], returns: int },
  mknod: { args: [pointer, int, size], returns: int },
  utimensat: { args: [int, pointer, pointer, int], returns: int },
  mount: { args: [pointer, pointer, pointer, size, pointer], returns: int },
  umount2: { args: [pointer, int], returns: int },
  chdir: { args: [pointer], returns: int },
  chroot: { args: [pointer], returns: int },
  prctl: { args: [int, size, size, size, size], returns: int },
  setgroups: { args: [size, pointer], returns: int },
  setresgid: { args: [int, int, int], returns: int },
  setresuid: { args: [int, int, int], returns: int },
  dlsym: { args: [pointer, pointer], returns: pointer },
  sigaction: { args: [int, pointer, pointer], returns: int },
  kill: { args: [int, int], returns: int },
  waitpid: { args: [int, pointer, int], returns: int },
  posix_spawn: { args: [pointer, pointer, pointer, pointer, pointer, pointer], returns: int },
  posix_spawnattr_init: { args: [pointer], returns: int },
  posix_spawnattr_setflags: { args: [pointer, int], returns: int },
  posix_spawnattr_setsigdefault: { args: [pointer, pointer], returns: int },
  posix_spawn_file_actions_init: { args: [pointer], returns: int },
  posix_spawn_file_actions_destroy: { args: [pointer], returns: int },
  posix_spawn_file_actions_adddup2: { args: [pointer, int, int], returns: int },
  posix_spawn_file_actions_addopen: { args: [pointer, int, pointer, int, int], returns: int },
  posix_spawn_file_actions_addchdir_np: { args: [pointer, pointer], returns: int },
})

export const O_NONBLOCK = 0o4000
export const O_CLOEXEC = 0o2000000

const errnoAddress = libc.__errno_location() as Pointer
export const errno = () => read.i32(errnoAddress)

/** An error shaped like those of `node:fs`, with the errno's name as its `code`. */
export function systemError(what: string, number = errno()): Error {
  // Importing it would add to the start of every sandbox.
  const code = process.getBuiltinModule('node:util').getSystemErrorName(-number)
  return Object.assign(new Error(`${code}: ${what}`), { code })
}

/** Passes a call's result through, or throws its errno. */
export function check(result: number | bigint, what: string): number {
  if (result < 0) throw systemError(what)
  return Number(result)
}

export function cString(text: string | Buffer): Buffer {
  const bytes = typeof text === 'string' ? Buffer.from(`${text}\0`) : Buffer.concat([text, Buffer.of(0)])
  if (bytes.indexOf(0) < bytes.length - 1) throw systemError('a NUL byte is not allowed in a name or argument', 22)
  return bytes
}
