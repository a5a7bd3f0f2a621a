import { BerthError, type ErrorCode, messageOf } from '../common/errors.ts'

const LONGEST_PATH = 4096

const byErrno: Record<string, [ErrorCode, string]> = {
  ENOENT: ['not_found', 'no such file or directory'],
  EEXIST: ['already_exists', 'it already exists'],
  ENOTEMPTY: ['already_exists', 'the directory is not empty'],
  ENOTDIR: ['invalid_argument', 'part of the path is not a directory'],
  EISDIR: ['invalid_argument', 'it is a directory'],
  ELOOP: ['invalid_argument', 'too many symbolic links'],
  ENAMETOOLONG: ['invalid_argument', 'the name is too long'],
  EINVAL: ['invalid_argument', 'invalid argument'],
  ENOEXEC: ['invalid_argument', 'it is not an executable'],
  ENXIO: ['invalid_argument', 'it is not a regular file'],
  EXDEV: ['invalid_argument', 'the two paths are on different file systems'],
  EBUSY: ['invalid_argument', 'it is a mount point'],
  ETXTBSY: ['wrong_state', 'it is a program that is running'],
  E2BIG: ['too_large', 'an argument or variable is longer than Linux allows (128 KiB); put it in a file'],
  EACCES: ['permission_denied', 'permission denied'],
  EPERM: ['permission_denied', 'the operation is not permitted'],
  EROFS: ['permission_denied', 'the file system is read-only'],
  ENOSPC: ['disk_full', "the sandbox's disk is full"],
  EMFILE: ['limit_reached', 'the sandbox has too many open files'],
  ENOMEM: ['limit_reached', 'the sandbox is out of memory'],
}

/** Says what a failed system call means to the caller. */
export function toGuestError(error: unknown): BerthError {
  if (error instanceof BerthError) return error
  const { code, path } = Object(error) as { code?: string; path?: string }
  const known = byErrno[code ?? '']
  if (!known) return new BerthError('internal', messageOf(error))
  const subject = path ?? messageOf(error).replace(/^\w+: /, '')
  return new BerthError(known[0], `${subject.slice(0, LONGEST_PATH)}: ${known[1]}`)
}
