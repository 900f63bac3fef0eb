# Sourced before cargo builds the `cuda` feature. With no nvcc on PATH, it installs one with micromamba.

toolkit_scripts=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
. "$toolkit_scripts/../../../.ci/cache.sh" || return

if ! command -v nvcc >/dev/null; then
  # A driver refuses PTX that is newer than itself, so this is the oldest CUDA 13.
  export CUDA_HOME=$SHARDLOCK_CI_CACHE/cuda-13.0
  if [ ! -e "$CUDA_HOME/complete" ]; then
    rm -rf "$CUDA_HOME"
    # The -dev packages have stubs to link with, so the libraries themselves (500 MB) are left out.
    micromamba create --quiet --yes --no-deps --prefix "$CUDA_HOME" --channel conda-forge \
      cuda-{nvcc-tools,nvvm-tools,nvvm-impl,crt-tools,nvrtc-dev}=13.0 \
      cuda-{nvcc-dev,crt-dev,cccl,cudart,cudart-dev,driver-dev}_linux-64=13.0 \
      libcublas-dev=13.1.0 libcurand-dev=10.4.0 >&2
    # The package that makes this link would bring a second C++ compiler.
    ln -s ../../nvvm "$CUDA_HOME/targets/x86_64-linux/nvvm"
    touch "$CUDA_HOME/complete"
  fi
  PATH=$CUDA_HOME/bin:$PATH
fi
export CUDA_HOME=${CUDA_HOME:-$(dirname "$(dirname "$(realpath "$(command -v nvcc)")")")}

# PTX for 8.0 runs on every later GPU. From 9.0 on, candle asks for PTX that runs on one generation only.
export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-80}
export NVCC=$toolkit_scripts/nvcc-ptx-only
export CUDAFORGE_THREADS=${CARGO_BUILD_JOBS:-$(nproc)}
