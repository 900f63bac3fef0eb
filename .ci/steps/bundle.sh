#!/usr/bin/env bash
# Builds the GPU bundle, and runs it outside the checkout over the driver double, at small sizes.
# The worker is left out: its own step builds it, and the double cannot run candle's kernels.
set -euo pipefail
. .ci/torch-cuda.sh

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

PYTHON=$PYTHON bundle/build --no-worker "$scratch/archive.tar.gz"
tar --extract --file "$scratch/archive.tar.gz" --directory "$scratch"

python=$(torch_over_double 2.11)
unset PYTHONDONTWRITEBYTECODE
export SHARDLOCK_BUNDLE=$scratch/shardlock-bundle PYTHONPYCACHEPREFIX=$SHARDLOCK_CI_CACHE/pycache
"${CARGO_TARGET_DIR:-target}/release/over-double" 2 \
  "$python" -m pytest --quiet -p no:cacheprovider --basetemp "$scratch/tests" bundle/tests "$@"
