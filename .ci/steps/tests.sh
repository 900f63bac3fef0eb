#!/usr/bin/env bash
# The README's test command, and the example that embeds the core alone.
set -euo pipefail

cargo test --workspace
cargo run --quiet -p shardlock-core --example toy_trainer | tail -n 1 | grep '^refused as '
