#!/usr/bin/env bash
# Runs a command on a Kubernetes of one real node, which ends with it. Usage: node.sh COMMAND...
#
# The node has namespaces and cgroups of its own, and no way out to the network. Its files are in a temporary folder.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
tools=$here/../../tools.sh

refuse() {
  echo "This machine cannot run a node: $1" >&2
  exit 1
}

((EUID == 0)) || refuse "that needs root."
[[ -d /sys/fs/cgroup/memory ]] || refuse "that needs cgroup v1."
command -v apt-get >/dev/null || refuse "its containerd and runc come from apt."
unshare --net --mount --pid --cgroup --fork true || refuse "it does not allow new namespaces."

NODE_PATH=$(dirname "$("$tools" kubelet)"):$(dirname "$("$tools" coredns)")
NODE_PACKAGES=$("$tools" container-tools)
NODE_STATE=$(mktemp -d)
export NODE_PATH NODE_PACKAGES NODE_STATE

# Below this shell's own in each hierarchy, so that the machine's limits still hold.
groups=()
while IFS=: read -r _ controllers own; do
  [[ -z $controllers ]] || groups+=("/sys/fs/cgroup/${controllers#name=}${own%/}/usher-node-$$")
done </proc/self/cgroup

clean_up() {
  local tries=0
  # A group can go only when the last of its processes has.
  for group in "${groups[@]}"; do
    while [[ -d $group ]] && ((tries++ < 300)); do
      find "$group" -depth -type d -delete 2>/dev/null || sleep 0.1
    done
  done
  rm -rf "$NODE_STATE"
}
trap clean_up EXIT

(
  for group in "${groups[@]}"; do
    mkdir "$group"
    for inherited in cpuset.cpus cpuset.mems; do
      [[ ! -e $group/$inherited ]] || cat "$group/../$inherited" >"$group/$inherited"
    done
    echo "$BASHPID" >"$group/cgroup.procs"
  done
  # Every process and mount goes when the first process does.
  exec unshare --net --mount --pid --cgroup --uts --ipc --kill-child --mount-proc "$here/boot.sh" "$@"
)
