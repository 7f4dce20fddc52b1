#!/usr/bin/env bash
# Builds an image with buildah, and gives it to the node that this runs on. No registry is in reach.
#
#   image.sh NAME checkout FOLDER       by that checkout's Dockerfile
#   image.sh NAME program FILE AS [ARGUMENT...]    a stand-in that runs one program under the name AS
set -euo pipefail
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
name=$1

from_scratch() {
  buildah build --quiet --tag "$1" --file <(printf '%s\n' 'FROM scratch' 'COPY . /' "${@:3}") "$2"
}

program() {
  local root arguments
  root=$(mktemp -d -p /var/tmp)
  install -D "$1" "$root/usr/local/bin/$2"
  # Only its own libraries, so that usher's preStop hook finds no more than in a real image.
  while read -r first _ path _; do
    [[ $first != /* ]] || install -D "$first" "$root$first"
    [[ $path != /* ]] || install -D "$path" "$root/lib/$first"
  done < <(ldd "$1" 2>/dev/null)
  arguments=$(printf ',"%s"' "/usr/local/bin/$2" "${@:3}")
  from_scratch "$name" "$root" 'ENV PATH=/usr/local/bin LD_LIBRARY_PATH=/lib' 'USER 65532' "ENTRYPOINT [${arguments#,}]"
}

# In place of Rust's image stands one in which this machine's compilers and downloaded crates are mounted.
checkout() {
  local root cargo_home=${CARGO_HOME:-$HOME/.cargo} toolchain base mounts=()
  root=$(mktemp -d -p /var/tmp)
  toolchain=$(rustc --print sysroot)
  base=$(awk '$1 == "FROM" { print $2; exit }' "$1/deploy/Dockerfile")
  for link in bin lib lib64; do ln -s "usr/$link" "$root/$link"; done
  mkdir "$root/tmp"
  from_scratch "$base" "$root" "ENV PATH=$toolchain/bin:/usr/bin CARGO_HOME=$cargo_home CARGO_NET_OFFLINE=true"
  for folder in /usr/{bin,include,lib,lib64,libexec,share} /etc/{alternatives,ssl} "$toolchain" "$cargo_home"; do
    mounts+=(--volume "$folder:$folder:ro")
  done
  buildah build --quiet --pull-never "${mounts[@]}" --tag "$name" --file "$1/deploy/Dockerfile" "$1"
}

"${@:2}" >/dev/null
buildah push --quiet "$name" "oci-archive:/var/tmp/image.tar:$name"
ctr --namespace=k8s.io images import /var/tmp/image.tar >/dev/null
