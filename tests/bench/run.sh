#!/usr/bin/env bash
# Runs one benchmark on the binary that ships. Usage: tests/bench/run.sh NAME [ARGUMENT...]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

name=${1:?usage: tests/bench/run.sh NAME [ARGUMENT...], where NAME is a folder of tests/bench}
shift
USHER_BIN=${USHER_BIN:-$(deploy/build-static.sh)}
export USHER_BIN
# Those that only drive processes belong to the harness, and need not wait for a second build of usher.
package=usher
grep -q "^name = \"$name\"" tests/harness/Cargo.toml && package=usher-harness
exec cargo bench --locked --package "$package" --bench "$name" -- "$@"
