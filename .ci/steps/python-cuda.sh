#!/usr/bin/env bash
# The Python package under PyTorch's real CUDA builds, over the driver double.
set -euo pipefail
. .ci/torch-cuda.sh

oldest=$(torch_over_double 2.11)
newest=$(torch_over_double 2.13)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Unoptimised, and beside the root workspace, whose dependencies are built already.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
export MATURIN_PEP517_ARGS='--profile dev' PYTHONPYCACHEPREFIX=$SHARDLOCK_CI_CACHE/pycache
export OMP_NUM_THREADS=1 PYTHONPATH=$scratch/installed
unset PYTHONDONTWRITEBYTECODE # Compiling PyTorch's Python in every process would double the time.
cargo build --quiet --locked --package shardlock-tests --bin over-double
over_double=$CARGO_TARGET_DIR/debug/over-double
"$PYTHON" -m pip install --quiet --root-user-action ignore --target "$PYTHONPATH" ./embed/python
"$PYTHON" -m pip install --quiet --root-user-action ignore --target "$PYTHONPATH" --no-deps --no-compile torchao==0.18.0
cp -r embed/python/{tests,benches,pyproject.toml} "$scratch"
export SHARDLOCK_CHECKOUT=$PWD
cd "$scratch"

# run_tests PYTHON GPUS [ARGUMENT...]
run_tests() {
  # The GPU tests would only be skipped if the double were not found.
  "$over_double" "$2" "$1" -c "import torch; assert torch.cuda.device_count() == $2"
  "$over_double" "$2" "$1" -m pytest --quiet -p no:cacheprovider "${@:3}"
}

# python-package.sh has run the CPU tests on the newest release, with no GPU.
run_tests "$oldest" 1 >oldest.log 2>&1 &
oldest_job=$!
trap 'wait; cat "$scratch/oldest.log"; rm -rf "$scratch"' EXIT
run_tests "$newest" 1 -m gpu
run_tests "$oldest" 0 tests/test_{guard,placement,placement_engines,manual}.py
# By the double's clock. It fails if it misses a target.
"$over_double" 1 "$newest" benches/bench.py moves --bytes $((32 << 20))
wait "$oldest_job"
