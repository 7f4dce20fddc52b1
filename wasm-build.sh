#!/usr/bin/env bash
# Builds the filter module and prints its path. Arguments go to `cargo build`; --clippy lints the module instead.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

target=wasm32-unknown-unknown
# A folder of its own: when the sidecar's build script runs this, the usual one is locked.
target_dir=${USHER_WASM_TARGET_DIR:-$PWD/target/filter}

# This also beats flags meant for the host, such as its linker, which are wrong for wasm.
export CARGO_ENCODED_RUSTFLAGS=-Ctarget-feature=+simd128

has_target() {
  [[ -d $(rustc --print target-libdir --target $target 2>/dev/null) ]]
}

if ! has_target && ! { rustup target add $target >&2 && has_target; }; then
  echo "rustup cannot add $target, so conda-forge's Rust builds the module" >&2
  cargo=$(tests/tools.sh wasm-cargo)
  PATH=$(dirname "$cargo"):$PATH
fi

options=(--locked --package usher-filter --target "$target" --profile wasm --target-dir "$target_dir")
if [[ ${1:-} == --clippy ]]; then
  exec cargo clippy "${options[@]}" --all-features -- --deny warnings
fi
cargo build "${options[@]}" "$@" >&2
echo "$target_dir/$target/wasm/usher_filter.wasm"
