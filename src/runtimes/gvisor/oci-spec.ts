import { join } from 'node:path'
import { limits } from '../../common/limits.ts'
import { guestCommand, guestPaths } from '../../wire/guest-layout.ts'
import type { GuestSpec } from '../runtime.ts'

// These act inside gVisor's kernel only. The agent mounts the root with SYS_ADMIN and keeps it from its children.
const CAPABILITIES = [
  ...['AUDIT_WRITE', 'CHOWN', 'DAC_OVERRIDE', 'DAC_READ_SEARCH', 'FOWNER', 'FSETID', 'KILL', 'MKNOD'],
  ...[
    'NET_BIND_SERVICE',
    'SETFCAP',
    'SETGID',
    'SETPCAP',
    'SETUID',
    'SYS_ADMIN',
    'SYS_CHROOT',
    'SYS_NICE',
    'SYS_PTRACE',
  ],
].map((name) => `CAP_${name}`)

export const diskFolder = (folder: string) => join(folder, 'disk')

const rlimit = (type: string, value: number) => ({ type, soft: value, hard: value })

export function ociSpec(spec: GuestSpec) {
  const disk = diskFolder(spec.folder)
  const diskOptions = [`size=${spec.resources.diskMiB}m`]
  return {
    ociVersion: '1.0.2',
    hostname: 'berth',
    root: { path: 'rootfs', readonly: true },
    process: {
      cwd: '/',
      user: { uid: 0, gid: 0 },
      args: guestCommand('agent'),
      env: ['HOME=/', 'BUN_RUNTIME_TRANSPILER_CACHE_PATH=0'],
      capabilities: { bounding: CAPABILITIES, effective: CAPABILITIES, permitted: CAPABILITIES },
      rlimits: [rlimit('RLIMIT_NPROC', limits.processesPerUser), rlimit('RLIMIT_NOFILE', limits.openFiles)],
    },
    mounts: [
      { destination: guestPaths.agent, type: 'bind', source: spec.agentFolder, options: ['ro'] },
      { destination: guestPaths.disk, type: 'bind', source: disk, options: diskOptions },
      {
        destination: '/dev/shm',
        type: 'tmpfs',
        source: 'shm',
        options: ['mode=1777', `size=${Math.floor(spec.resources.memoryMiB / 2)}m`],
      },
    ],
    linux: { cgroupsPath: spec.cgroup.location.path, namespaces: [{ type: 'network', path: spec.networkPath }] },
    annotations: {
      'dev.gvisor.spec.rootfs.source': spec.imageFile,
      'dev.gvisor.spec.rootfs.type': 'erofs',
      // The disk is a file system inside gVisor, with a size, whose pages live in one host file in that folder.
      'dev.gvisor.spec.mount.disk.source': disk,
      'dev.gvisor.spec.mount.disk.type': 'tmpfs',
      'dev.gvisor.spec.mount.disk.share': 'container',
      'dev.gvisor.spec.mount.disk.options': diskOptions.join(),
    },
  }
}
