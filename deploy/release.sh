#!/usr/bin/env bash
# Packs a release archive and a wheel, and prints their paths. The archive has the binary, the filter module, the chart,
# manifests, docs and checksums. The wheel has the binary alone.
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

# The name usher is taken on PyPI. A static binary needs nothing of the system, so it has the oldest tag in use.
package=$scratch/wheel/usher_gateway-$version
install -D -m 755 "$binary" "$package.data/scripts/usher"
install -D -m 644 "$root/LICENSE" "$package.dist-info/licenses/LICENSE"
printf '%s\n' 'Wheel-Version: 1.0' 'Root-Is-Purelib: false' "Tag: py3-none-manylinux_2_17_$(uname -m)" >"$package.dist-info/WHEEL"
printf '%s\n' 'Metadata-Version: 2.4' 'Name: usher-gateway' "Version: $version" 'License-Expression: Apache-2.0' \
  'License-File: LICENSE' 'Summary: An endpoint picker for LLM serving, inside stock Envoy' \
  'Description-Content-Type: text/markdown' '' "$(<"$root/README.md")" >"$package.dist-info/METADATA"
"$("$root/tests/tools.sh" wheel)" pack --dest-dir "$scratch" "$scratch/wheel" >/dev/null
wheel=$(basename "$scratch"/*.whl)

mkdir -p "$output"
mv "$scratch/$wheel" "$output"
cd "$output"
tar -C "$scratch" --sort=name --owner=0 --group=0 --numeric-owner -czf "$name.tar.gz" "$name"
for file in "$name.tar.gz" "$wheel"; do
  sha256sum "$file" >"$file.sha256"
  echo "$PWD/$file"
done
