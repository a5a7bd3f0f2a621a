import { limits } from '../../common/limits.ts'
import { GATEWAY_ADDRESS, GUEST_ADDRESS } from '../../wire/egress.ts'
import { guestCommand, guestPaths } from '../../wire/guest-layout.ts'
import { HOST_CID } from './vsock.ts'

/** What a guest's kernel needs, built in or as modules. */
export const GUEST_MODULES = [
  ...['virtio_mmio', 'virtio_blk', 'virtio_net', 'vmw_vsock_virtio_transport'],
  ...['erofs', 'overlay'],
]

export const bootArguments = (memoryMiB: number) =>
  [
    'console=ttyS0 quiet reboot=k panic=-1 pci=off',
    'i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd',
    // Huge pages would make each small write dirty, and so save, 2 MiB.
    'transparent_hugepage=never',
    `BERTH_MEMORY_MIB=${memoryMiB}`,
  ].join(' ')

/** The initramfs's one program. It leaves the agent what gVisor would: the image as its root, and a disk. */
export const GUEST_INIT = `#!/busybox sh
set -e
/busybox mkdir -p /bin /dev /image
/busybox --install -s /bin
for module in /modules/*; do [ ! -e "$module" ] || insmod "$module"; done
mount -t devtmpfs dev /dev
mount -t erofs -o ro /dev/vda /image
cd /image
mount -t erofs -o ro /dev/vdb .${guestPaths.agent}
mount -t ext4 -o noatime,noinit_itable /dev/vdc .${guestPaths.disk}
mount --move /dev dev
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mkdir dev/pts dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts dev/pts
mount -t tmpfs -o mode=1777,size=$((BERTH_MEMORY_MIB / 2))m shm dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
hostname berth
[ ! -d proc/sys/net/ipv6 ] || echo 1 >proc/sys/net/ipv6/conf/eth0/disable_ipv6
ip link set lo up
ip link set eth0 up
ip address add ${GUEST_ADDRESS}/30 dev eth0
ip route add default via ${GATEWAY_ADDRESS}
ulimit -u ${limits.processesPerUser}
ulimit -n ${limits.openFiles}
export HOME=/ BUN_RUNTIME_TRANSPILER_CACHE_PATH=0
exec switch_root /image ${guestCommand('agent').join(' ')} '{"hostCid":${HOST_CID},"memoryMiB":'$BERTH_MEMORY_MIB}
`
