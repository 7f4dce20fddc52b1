#!/usr/bin/env bash
# Everything that CI checks: formatting, lints, and every test that is not opt-in. It downloads what it needs.
# Arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

step() {
  printf '\n==> %s (%d s in)\n' "$1" "$SECONDS"
}

# Each run would only fill the disk with what the next cannot use.
[[ -z ${CI:-} ]] || export CARGO_INCREMENTAL=0

step "Tools"
for tool in envoy etcd kube-apiserver kube-controller-manager kube-scheduler kubectl helm valkey-server promtool curl jq envoy-wheel pip wheel; do
  tests/tools.sh "$tool"
done
cargo fmt --version || rustup component add rustfmt
cargo clippy --version || rustup component add clippy

step "Formatting"
cargo fmt --all --check
cargo fmt --manifest-path tests/fuzz/Cargo.toml --check

step "Shell, Python and workflows"
ours() {
  find . \( -name target -o -name .tools -o -name .git \) -prune -o -name "$1" -print
}
mapfile -t scripts < <(ours '*.sh')
mapfile -t python < <(ours '*.py')
"$(tests/tools.sh shellcheck)" .ci/run "${scripts[@]}"
"$(tests/tools.sh actionlint)" -shellcheck "$(tests/tools.sh shellcheck)" .github/workflows/*.yaml
ruff=$(tests/tools.sh ruff)
"$ruff" check --no-cache --line-length 120 "${python[@]}"
"$ruff" format --no-cache --line-length 120 --check "${python[@]}"
"$(tests/tools.sh mypy)" --cache-dir /dev/null --disallow-untyped-defs --ignore-missing-imports "${python[@]}"

step "The filter module"
./wasm-build.sh --clippy
USHER_WASM=$(./wasm-build.sh)
export USHER_WASM

step "Clippy"
cargo clippy --locked --workspace --all-targets -- --deny warnings

step "Tests"
cargo test --locked --workspace --no-fail-fast "$@"
step "Passed"
