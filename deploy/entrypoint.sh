#!/bin/sh
set -eu

# On cgroup v2 only a cgroup without processes can hand limits down. Stepping into this leaf, while still alone in the
# container, lets the worker put its sandboxes beside it: under the container's limits, and ended with it.
own=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
if [ $$ = 1 ] && [ -w "$own/cgroup.subtree_control" ]; then
  mkdir -p "$own/berth.main"
  echo 0 >"$own/berth.main/cgroup.procs"
fi

# Guests and bridges are orphans by design, so something must reap them.
exec tini -- berth "$@"
