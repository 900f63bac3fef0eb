#!/usr/bin/env bash
# Formatting, lints and types. The workspaces under embed/ and fuzz/ have steps of their own.
set -euo pipefail
. .ci/python.sh

cargo fmt --all --check
cargo clippy --quiet --locked --workspace --all-targets -- --deny warnings
cargo clippy --quiet --locked -p shardlock-gpu --no-default-features --features cuda-12 -- --deny warnings

"$PYTHON" -m ruff check --quiet --no-cache .
"$PYTHON" -m ruff format --quiet --no-cache --diff .
git ls-files -z '*.py' ':!embed' |
  xargs -0 "$PYTHON" -m mypy --strict --no-error-summary --cache-dir "$SHARDLOCK_CI_CACHE/mypy" \
    --explicit-package-bases --scripts-are-modules --ignore-missing-imports --allow-untyped-calls \
    --implicit-reexport
