#!/bin/bash
# Runs a command on what looks like a machine of its own: new namespaces, a cgroup, no route out, and private folders
# and tunables where Kubernetes writes. However it ends, all of that goes, with every process in it.
set -euo pipefail
top=/sys/fs/cgroup
hierarchies() { awk -F: '$2 != "" { print $2 ":" $3 }' /proc/self/cgroup; }

if [ $$ = 1 ]; then
  mount -t sysfs sysfs /sys
  if [ "$CGROUP_VERSION" = 2 ]; then
    mount -t cgroup2 cgroup2 $top
    mkdir $top/node
    echo 0 >$top/node/cgroup.procs
  else
    mount -t tmpfs cgroups $top
    for hierarchy in $(hierarchies); do
      controllers=${hierarchy%%:*}
      mkdir "$top/${controllers#name=}"
      mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "$top/${controllers#name=}"
    done
  fi
  mount -t tmpfs run /run
  for folder in /var/lib /var/log; do
    mkdir -p "$TMPDIR$folder"
    mount --bind "$TMPDIR$folder" $folder
  done
  # The kubelet would set these for the whole kernel.
  for tunable in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${tunable#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${tunable%=*}"
  done
  mount --make-rshared /
  hostname node
  # The namespace cannot end while a task in it is frozen, so the outer shell is told, and does not just wait.
  code=0
  "$@" || code=$?
  echo $code >"$TMPDIR/exit-code"
  exit
fi

scratch=$(mktemp -d -t berth-node-XXXXXX)
chmod 755 "$scratch"
cgroups=()
clean_up() {
  set +e
  trap '' INT TERM HUP PIPE
  [ -z "${inside:-}" ] || kill -KILL "$inside" 2>/dev/null
  for _ in {1..300}; do
    for cgroup in "${cgroups[@]}"; do
      find "$cgroup" -name freezer.state -exec sh -c 'for file; do echo THAWED >"$file"; done' - {} +
      find "$cgroup" -depth -type d -delete
    done 2>/dev/null
    left=$(for cgroup in "${cgroups[@]}"; do [ ! -d "$cgroup" ] || echo "$cgroup"; done)
    [ -n "$left" ] || break
    sleep 0.1
  done
  rm -rf --one-file-system "$scratch"
  [ -z "$left" ] || { echo "left behind: $left" >&2; exit 1; }
}
trap clean_up EXIT
trap 'exit 1' INT TERM HUP

if [ -e $top/cgroup.controllers ]; then
  export CGROUP_VERSION=2
  cgroups=("$top/${scratch##*/}")
else
  export CGROUP_VERSION=1
  for hierarchy in $(hierarchies); do
    folder=$top/${hierarchy%%:*}
    folder=${folder/name=/}
    [ ! -d "$folder${hierarchy#*:}" ] || folder=$folder${hierarchy#*:}
    cgroups+=("$folder/${scratch##*/}")
  done
fi
mkdir "${cgroups[@]}"
for cgroup in "${cgroups[@]}"; do
  [ $CGROUP_VERSION = 2 ] || [ ! -e "$cgroup/cpuset.cpus" ] ||
    for file in cpuset.cpus cpuset.mems; do cat "$cgroup/../$file" >"$cgroup/$file"; done
  # On a busy machine its dozens of processes would otherwise get the share of one.
  [ ! -e "$cgroup/cpu.shares" ] || echo 8192 >"$cgroup/cpu.shares"
done

(
  for cgroup in "${cgroups[@]}"; do echo 0 >"$cgroup/cgroup.procs"; done
  HOME=$scratch TMPDIR=$scratch exec setpriv --pdeathsig=KILL \
    unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc -- "$0" "$@"
) &
inside=$!
disown
while [ ! -s "$scratch/exit-code" ] && kill -0 $inside 2>/dev/null; do sleep 0.2; done
kill -0 $inside 2>/dev/null || inside=
exit "$(cat "$scratch/exit-code" 2>/dev/null || echo 1)"
