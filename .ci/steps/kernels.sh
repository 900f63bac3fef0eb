#!/usr/bin/env bash
# Checks the committed PTX with NVIDIA's own compilers, and our NCCL bindings with NVIDIA's own
# header and library. With --write, regenerates the PTX first.
set -euo pipefail
. .ci/python.sh

# The oldest CUDA that we support, because a driver refuses PTX that is newer than itself.
wheels=$SHARDLOCK_CI_CACHE/nvidia
if [ ! -e "$wheels/complete" ]; then
  rm -rf "$wheels"
  "$PYTHON" -m pip install --quiet --root-user-action ignore --no-deps --prefix "$wheels" \
    --ignore-installed nvidia-cuda-nvrtc-cu12==12.0.140 nvidia-cuda-nvcc-cu12==12.0.140 \
    nvidia-nccl-cu12==2.27.7
  touch "$wheels/complete"
fi
nvidia=$(echo "$wheels"/lib/python3.*/site-packages/nvidia)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

ptx=gpu/kernels/kernels.ptx
LD_LIBRARY_PATH=$nvidia/cuda_nvrtc/lib "$PYTHON" gpu/kernels/compile.py libnvrtc.so.12 >"$scratch/ptx"
if [ "${1:-}" = --write ]; then
  cp "$scratch/ptx" $ptx
elif ! cmp --quiet "$scratch/ptx" $ptx; then
  echo "$ptx is stale: run .ci/steps/kernels.sh --write" >&2
  exit 1
fi

# An operation with no rounding mode may be fused later, and the others are not exact.
if grep -En '(fma|mad)\.[a-z.]*f(32|64)|(add|sub|mul)\.f(32|64)|\.(approx|full|ftz)\.' $ptx; then
  echo "$ptx has arithmetic that may round differently from the host's" >&2
  exit 1
fi
for kernel in convert adamw; do
  sed -n "/\.entry $kernel(/,/^}/p" $ptx | grep -c 'ld\.global.*\.v4\.' >/dev/null ||
    { echo "$kernel has no 16-byte loads" >&2; exit 1; }
done
for arch in sm_70 sm_80 sm_90; do
  "$nvidia/cuda_nvcc/bin/ptxas" --gpu-name $arch --warn-on-spills --warn-on-local-memory-usage \
    --warning-as-error $ptx --output-file "$scratch/cubin"
done

# nccl.h needs only a stream type from the toolkit's headers.
echo 'typedef struct CUstream_st *cudaStream_t;' >"$scratch/cuda_runtime.h"
touch "$scratch/cuda_fp16.h"
cc -fsyntax-only -I "$scratch" -I "$nvidia/nccl/include" gpu/tests/nccl_abi.c
NCCL_SOCKET_IFNAME=lo VIRTUAL_ENV=$wheels cargo test --quiet -p shardlock-gpu --test device -- --ignored finds_nvidias_nccl
