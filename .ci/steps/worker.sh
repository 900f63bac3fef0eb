#!/usr/bin/env bash
# The candle worker: lints, the CUDA build, tests on tiny models, and a real model against PyTorch.
set -euo pipefail
. .ci/python.sh
. .ci/api.sh
cd embed/worker

cargo fmt --check
"$PYTHON" -m mypy --strict --no-error-summary --cache-dir "$SHARDLOCK_CI_CACHE/mypy" \
  --ignore-missing-imports --allow-untyped-calls tests/vectors.py benches/*.py cuda/*.py

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

fail() {
  echo "$*" >&2
  exit 1
}

# The `cuda` feature is compiled with nvcc and linked. With no GPU, its kernels cannot be run.
(
  . cuda/toolkit.sh
  binary=$scratch/shardlock-train
  ./build-cuda "$binary"
  cargo clippy --quiet --locked --features cuda --all-targets --test smollm -- --deny warnings

  # One kernel from each of candle's modules that the worker uses.
  for kernel in affine_f32 badd_f32 cast_f32_f64 const_set_f32 is_u32_f32 fast_sum_f32 uexp_f32; do
    grep --quiet --text --fixed-strings ".entry $kernel(" "$binary" || fail "no PTX for $kernel"
  done

  # It starts with only the libraries that the manual names, for which NVIDIA's stubs stand in.
  stubs=$(echo "$CUDA_HOME"/targets/*/lib/stubs)
  needed=$(readelf --dynamic "$binary" | grep -oE 'lib(cu|nv)[^]]*' | LC_ALL=C sort | xargs)
  [ "$needed" = 'libcublas.so.13 libcuda.so.1 libcurand.so.10' ] || fail "it links with $needed"
  for library in $needed; do ln -s "$stubs/${library%.*}" "$scratch/$library"; done
  export LD_LIBRARY_PATH=$scratch
  "$PYTHON" cuda/smoke.py "$binary" --backend host >"$scratch/json" || fail "$(<"$scratch/json")"
  if "$PYTHON" cuda/smoke.py "$binary" >"$scratch/json" || ! grep --quiet cuInit "$scratch/json"; then
    fail "on a stub of the driver, cuda/smoke.py must get as far as cuInit: $(<"$scratch/json")"
  fi
)

compare_api .

export CANDLE_NUM_THREADS=1
RAYON_NUM_THREADS=1 cargo test --quiet --locked
cargo test --quiet --locked --test smollm
