#!/usr/bin/env bash
# Fuzzes usher's own parsers, one after another. Needs a C++ compiler and `cargo install cargo-fuzz`.
# Usage: [FUZZ_SECONDS=600] tests/fuzz/run.sh [prompt|frame|promtext|usage|form|events]...
#
# An input that fails is saved under tests/fuzz/artifacts. Make it a test beside the parser.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

(($#)) || set -- prompt frame promtext usage form events
for target; do
  mkdir -p "corpus/$target"
  # The parsers have no unsafe code, so a sanitizer, which needs nightly Rust, would add little.
  cargo fuzz run --fuzz-dir . --sanitizer none --debug-assertions "$target" "corpus/$target" "seeds/$target" -- \
    -max_total_time="${FUZZ_SECONDS:-600}" -max_len=16384 -print_final_stats=1
done
