#!/usr/bin/env bash
# The README's test command, the job crate without downloads, and the example that embeds the core alone.
set -euo pipefail

cargo test --workspace
cargo test --quiet -p shardlock-job --no-default-features --test source
cargo run --quiet -p shardlock-core --example toy_trainer | tail -n 1 | grep '^refused as '
