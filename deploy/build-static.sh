#!/usr/bin/env bash
# Builds usher as a static binary and prints its path. It must be static because it also runs as the preStop hook in
# Envoy's image, which lacks libgcc. It links glibc, since musl's allocator is slow with several threads.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Naming the target keeps the flags away from build scripts and macros, which cannot be static.
target=$(rustc --print host-tuple)
target_dir=${CARGO_TARGET_DIR:-$PWD/target}
RUSTFLAGS="-C target-feature=+crt-static" \
  cargo build --locked --release --package usher --target "$target" --target-dir "$target_dir" >&2
echo "$target_dir/$target/release/usher"
