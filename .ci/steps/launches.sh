#!/usr/bin/env bash
# Checks the command against collections of real launches, where they are present.
set -euo pipefail
. .ci/python.sh

"$PYTHON" -m ruff check --quiet .ci/launches.py
"$PYTHON" -m mypy --strict --no-error-summary --cache-dir /dev/null .ci/launches.py

launches=../shared/launches
[ -d "$launches" ] || exit 0
cargo build --quiet -p shardlock
shardlock="${CARGO_TARGET_DIR:-target}/debug/shardlock"
"$PYTHON" .ci/launches.py "$shardlock" expected "$launches/scripts"
"$PYTHON" .ci/launches.py "$shardlock" known-good "$launches/known-good.json"
