#!/usr/bin/env bash
# Gets Envoy, builds usher, and runs `usher demo`: a gateway on simulated model servers. Arguments go to `usher demo`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ENVOY_BIN=$(tests/tools.sh envoy)
export ENVOY_BIN
# A debug build is ready in half the time, and is fast enough for a look.
exec cargo run --locked --package usher -- demo "$@"
