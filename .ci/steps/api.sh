#!/usr/bin/env bash
# The crates' docs build without a warning, and their public API is the one that was promised.
set -euo pipefail
. .ci/api.sh

cargo fmt --check --manifest-path "$API_TOOL"
cargo clippy --quiet --locked --manifest-path "$API_TOOL" --target-dir "$SHARDLOCK_CI_CACHE/api" --all-targets -- --deny warnings
cargo test --quiet --locked --manifest-path "$API_TOOL" --target-dir "$SHARDLOCK_CI_CACHE/api"
compare_api check check/compat core gpu job model sim
