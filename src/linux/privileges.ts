import { ptr } from 'bun:ffi'
import { check, cString, libc } from './libc.ts'

const MS_BIND_RECURSIVE = 0x1000 | 0x4000
const MNT_DETACH = 2
const SYS_PIVOT_ROOT = 155
const PR_CAPBSET_DROP = 24
const CAP_SYS_ADMIN = 21

/** Leaves root for good, in every thread. */
export function becomeUser(uid: number): void {
  check(libc.setgroups(0, null), 'setgroups')
  check(libc.setresgid(uid, uid, uid), 'setresgid')
  check(libc.setresuid(uid, uid, uid), 'setresuid')
}

export function changeRoot(directory: string): void {
  check(libc.chroot(cString(directory)), `chroot ${directory}`)
  process.chdir('/')
}

export function mount(type: string, target: string, options: string): void {
  check(libc.mount(cString(type), cString(target), cString(type), 0, cString(options)), `mount ${type} on ${target}`)
}

export function bindMount(source: string, target: string): void {
  check(libc.mount(cString(source), cString(target), null, MS_BIND_RECURSIVE, null), `bind ${source} to ${target}`)
}

const here = cString('.')

/** Makes a mount the root, and lets go of the old one. */
export function pivotRoot(directory: string): void {
  process.chdir(directory)
  check(libc.syscall(SYS_PIVOT_ROOT, ptr(here), ptr(here), 0), 'pivot_root')
  check(libc.umount2(here, MNT_DETACH), 'umount')
  process.chdir('/')
}

/** Children of this thread lose CAP_SYS_ADMIN, which would exempt them from the limit on processes. */
export function withholdAdministration(): void {
  check(libc.prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN, 0, 0, 0), 'prctl')
}
