#!/usr/bin/env bash
# Packs a release archive and prints its path: the binary, the filter module, the chart, manifests, docs and checksums.
# Usage: deploy/release.sh [--binary FILE] [--output FOLDER]
#
# Without --binary it builds a static one. The default output folder is dist in the checkout.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
binary=
output=$root/dist
while (($#)); do
  case $1 in
    --binary) binary=${2:?--binary needs a file} ;;
    --output) output=${2:?--output needs a folder} ;;
    *)
      echo "usage: deploy/release.sh [--binary FILE] [--output FOLDER]" >&2
      exit 2
      ;;
  esac
  shift 2
done
[[ -n $binary ]] || binary=$("$root/deploy/build-static.sh")
binary=$(realpath -e "$binary")

read -r _ version _ < <("$binary" --version)
name=usher-$version-linux-$(uname -m)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
folder=$scratch/$name

install -D -m 755 "$binary" "$folder/usher"
# The binary's own module, so that the two cannot differ.
"$binary" init --dir "$scratch/init" --log-level warn
cp "$scratch"/init/*.wasm "$folder/usher.wasm"
cp -r "$root"/{LICENSE,README.md,docs} "$folder"
mkdir "$folder/deploy"
cp -r "$root"/deploy/{chart,examples,manifests.yaml} "$folder/deploy"
(cd "$folder" && find . -type f -print0 | sort -z | xargs -0 sha256sum) >"$scratch/SHA256SUMS"
mv "$scratch/SHA256SUMS" "$folder"

mkdir -p "$output"
cd "$output"
tar -C "$scratch" --sort=name --owner=0 --group=0 --numeric-owner -czf "$name.tar.gz" "$name"
sha256sum "$name.tar.gz" >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
