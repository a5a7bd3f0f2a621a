import { SUDO_SCRIPT } from '../images/build-tools.ts'
import { MAKE_IMAGE, MOUNT_POINTS } from '../images/image.ts'
import { GATEWAY_ADDRESS } from '../wire/egress.ts'
import { buildPaths, DEFAULT_USER } from '../wire/guest-layout.ts'

// What a build does inside its sandboxes, as root and with Berth's own tools. Users' text comes only as arguments.

const { tools, work, upload, image, defaults } = buildPaths

/** Makes the folders of a path that are missing, for an owner. */
const MAKE_FOLDER = `
make_folder() {
  [ -d "$1" ] && return
  make_folder "$(dirname "$1")" "$2"
  mkdir "$1"
  chown "$2" "$1"
}`

/** Images differ in the programs that they have for this, and agree on the files. */
const ADD_USER = String.raw`
free_id() { awk -F: '{ taken[$3] } END { for (id = '$1'; id in taken; id++); print id }' /etc/passwd /etc/group; }
has() { cut -d: -f1 "$1" | grep -qxF -- "$2"; }
gid_of() { awk -F: -v name="$1" '$1 == name { print $3 }' /etc/group; }
add_line() { [ -z "$(tail -c1 "$1")" ] || echo >>"$1"; echo "$2" >>"$1"; }
add_group() {
  has /etc/group "$1" && return
  add_line /etc/group "$1:x:$2:"
  [ ! -f /etc/gshadow ] || add_line /etc/gshadow "$1:!::"
}
add_user() {
  if ! has /etc/passwd "$1"; then
    id=${'$'}{3:-$(free_id 1000)}
    add_group "$1" $id
    add_line /etc/passwd "$1:x:$id:$(gid_of "$1")::/home/$1:/bin/bash"
    [ ! -f /etc/shadow ] || add_line /etc/shadow "$1:!:1::::::"
    mkdir -p "/home/$1"
    [ ! -d /etc/skel ] || cp -a /etc/skel/. "/home/$1"
    chown -hR "$1:" "/home/$1"
  fi
  [ -n "$2" ] || return 0
  add_group sudo $(free_id 900)
  id -Gn "$1" | tr ' ' '\n' | grep -qx sudo || sed -i -E "/^sudo:/ { s/([^:])$/\1,/; s/$/$1/ }" /etc/group
}`

export const scripts = {
  /** Arguments: skopeo's name for the image, or nothing for the upload; and its options. Prints the image's variables. */
  pull: String.raw`
source=$1; shift
if [ -z "$source" ]; then
  tar -tf ${upload} >names
  if grep -qxE '(\./)?manifest.json' names; then source=docker-archive:${upload}; else source=oci-archive:${upload}; fi
fi
# In this sandbox, localhost can only mean a registry on the host.
echo ${GATEWAY_ADDRESS} localhost >/etc/hosts
/usr/bin/skopeo --insecure-policy --tmpdir ${work} copy --retry-times 2 \
  --dest-compress-format gzip "$@" "$source" oci:layout:image >&2
rm -f ${upload}
/usr/bin/skopeo inspect --config oci:layout:image
# umoci would keep such a name inside the root, and say nothing.
for blob in layout/blobs/*/*; do tar -I /usr/bin/gzip -Ptf "$blob" 2>/dev/null || :; done >names &
/usr/bin/umoci raw unpack --image layout:image root >&2
wait
if grep -m1 -E '(^|/)\.\.(/|$)' names >&2; then echo 'a layer reaches outside its root' >&2; exit 1; fi
rm -rf layout root/.berth root/proc root/sys root/dev
# gVisor mounts something of its own at /tmp, until the agent has made the root.
[ -d root/tmp ] && [ ! -L root/tmp ] || rm -f root/tmp
mkdir -p root/tmp ${MOUNT_POINTS.map((path) => `root${path}`).join(' ')}
cp -a ${tools} root${tools}
${MAKE_IMAGE.join(' ')} ${image} root >&2`,

  /** Gives a pulled image what E2B's clients expect of a sandbox. */
  prepare: String.raw`${ADD_USER}
mkdir -p /bin /etc /root /usr/local/bin
chmod 1777 /tmp
[ -e /bin/sh ] || ln -sf ${tools}/busybox /bin/sh
[ -e /bin/bash ] || ln -sf ${tools}/bin/bash /bin/bash
touch /etc/passwd /etc/group
has /etc/passwd root || add_line /etc/passwd root:x:0:0::/root:/bin/bash
add_group root 0
# Above the numbers that useradd gives, as Dockerfiles count on 1000 being free.
add_user ${DEFAULT_USER} sudo $(free_id 61000)
rm -f /usr/local/bin/sudo /etc/hostname /etc/hosts
printf %s '${SUDO_SCRIPT}' >/usr/local/bin/sudo
chmod 755 /usr/local/bin/sudo
echo berth >/etc/hostname
printf '127.0.0.1 localhost berth\n::1 localhost\n' >/etc/hosts
# Every command is a login shell, whose profile must not replace the template's PATH.
[ ! -f /etc/profile ] || sed -i -E 's/^(\s*)((export )?PATH="?\/)/\1: \2/' /etc/profile`,

  /** Arguments: the name or `#` and a number; anything to let it use sudo; and a group to make its own. */
  user: `${ADD_USER}
name=$1 number=
if [[ $1 == '#'* ]]; then
  number=\${1#?}
  name=$(awk -F: '$3 == '$number' { print $1; exit }' /etc/passwd)
  name=\${name:-user$number}
fi
add_user "$name" "$2" $number
[ -n "$3" ] || exit 0
gid=$3
if [[ $3 != [0-9]* ]]; then
  add_group "$3" $(free_id 1000)
  gid=$(gid_of "$3")
fi
awk -F: -v OFS=: -v name="$name" -v gid=$gid '$1 == name { $4 = gid } 1' /etc/passwd >passwd
cat passwd >/etc/passwd`,

  /** Arguments: the path and its owner. */
  workdir: `${MAKE_FOLDER}\nmake_folder "$1" "$2"`,

  /** Arguments: the source in the upload, the target, the owner and the mode. GNU tar refuses what would escape. */
  copy: `${MAKE_FOLDER}
source=context/$1 target=$2
mkdir context
tar -xpf ${upload} --no-same-owner -C context
rm ${upload}
# An upload for a pattern holds its matches alone, so all that is under the pattern's fixed part is copied.
until [ -e "$source" ] || [ -L "$source" ]; do source=$(dirname "$source"); done
if [ "$source" != "context/$1" ] && [ ! -d "$target" ] && [[ $target != */ ]]; then
  shopt -s dotglob nullglob
  matches=("$source"/*)
  [ \${#matches[@]} != 1 ] || source=\${matches[0]}
fi
chown -hR "$3" "$source"
[ -z "$4" ] || find "$source" ! -type l -exec chmod "$4" {} +
if [ -d "$source" ] && [ ! -L "$source" ]; then
  make_folder "$target" "$3"
  tar -cf - --numeric-owner -C "$source" . | tar -xpf - --numeric-owner --keep-directory-symlink --no-overwrite-dir -C "$target"
else
  case $target in */) make_folder "$target" "$3" ;; *) make_folder "$(dirname "$target")" "$3" ;; esac
  mv -f "$source" "$target"
fi
rm -rf context`,

  /** The argument is the template's defaults. */
  pack: String.raw`
printf %s "$1" >${defaults}
${MAKE_IMAGE.join(' ')} --exclude-regex='^(proc|sys|dev|\.berth/(agent|work|uploads))/' ${image} /`,

  /** Prints something unless it has run since this boot: no saved disk has its folder. */
  firstStart: '[ -d started ] || mkdir -v started || [ -d started ]',
}

export const scriptCommand = (name: keyof typeof scripts, args: string[]) => ({
  cmd: `${tools}/bin/bash`,
  args: ['-c', `set -euo pipefail; mkdir -p ${work}; cd ${work}\n${scripts[name]}`, name, ...args],
  envs: { PATH: `${tools}/bin`, BASH_ENV: '', LD_PRELOAD: '', LC_ALL: 'C' },
  cwd: '/',
})
