import { buildPaths, GUEST_LOADER, guestCommand } from '../wire/guest-layout.ts'

const { tools } = buildPaths

/** Images are pulled and unpacked in a sandbox of the base template, with the first two. */
export const TOOL_PACKAGES = ['skopeo', 'umoci', 'erofs-utils', 'busybox-static', 'bash-static']

export const SUDO_SCRIPT = `#!/bin/sh\nexec ${guestCommand('sudo').join(' ')} "$@"\n`

/** Runs inside the base image's root. Each image that is made from it, or pulled by it, gets the same tools. */
export const GATHER_TOOLS = String.raw`
mkdir -p ${tools}/lib ${tools}/bin
ln /usr/bin/bash-static ${tools}/bin/bash
ln /usr/bin/busybox ${tools}/busybox
for name in $(busybox --list | grep -vx tar); do ln -s ../busybox "${tools}/bin/$name"; done
# libc loads this one itself, when a thread ends.
cp -L /usr/lib/x86_64-linux-gnu/libgcc_s.so.1 ${tools}/lib
for program in /usr/bin/mkfs.erofs /usr/bin/tar; do
  name=$(basename $program)
  cp -L $program $(ldd $program | grep -o '/[^ ]*') ${tools}/lib
  printf '#!${tools}/bin/sh\nexec ${tools}/lib/${GUEST_LOADER} --library-path ${tools}/lib ${tools}/lib/%s "$@"\n' \
    $name >${tools}/bin/$name
done

# E2B's waitForPort asks this one question of ss, which few images have.
cat >${tools}/bin/ss <<'SS'
#!${tools}/bin/sh
PATH=${tools}/bin
for last; do :; done
port=$(printf %04X "$(echo "$last" | tr -d :)")
cat /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6 2>/dev/null | grep -E "^ *[0-9]+: [0-9A-F]+:$port [^ ]+ 0[A7] "
SS
chmod 755 ${tools}/bin/ss ${tools}/bin/tar ${tools}/bin/mkfs.erofs
`
