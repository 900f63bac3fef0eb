#!/usr/bin/env bash
# The README's test command, the job crate without downloads, and the example that embeds the core alone.
set -euo pipefail

cargo test --workspace
# By default it draws one launch for each release of each framework, to keep that command quick.
PROPTEST_CASES=3 cargo test --quiet --workspace --test recipes
cargo test --quiet -p shardlock-job --no-default-features --test source
cargo run --quiet -p shardlock-core --example toy_trainer | tail -n 1 | grep '^refused as '
