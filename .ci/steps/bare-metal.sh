#!/usr/bin/env bash
# Builds the core for a microcontroller, against a sysroot with neither `std` nor `alloc`.
# Then tests it with the same small capacities, since in the workspace it has the large ones.
set -euo pipefail
. .ci/cache.sh

target=thumbv7em-none-eabihf
version=$(rustc --version | cut -d' ' -f2)
sysroot=$SHARDLOCK_CI_CACHE/sysroot-$version

# rustup's own build of this target has `alloc`, which would hide a use of it.
if [ ! -e "$sysroot/complete" ]; then
  rm -rf "$sysroot"
  micromamba create --quiet --yes --prefix "$sysroot/source" --channel conda-forge --no-deps \
    "rust-src=$version"
  build() {
    RUSTC_BOOTSTRAP=1 rustc "$@" --crate-type rlib --target $target --sysroot "$sysroot" \
      --cap-lints allow --out-dir "$sysroot/lib/rustlib/$target/lib"
  }
  build "$sysroot/source/lib/rustlib/src/rust/library/core/src/lib.rs" --crate-name core \
    --edition 2024 -Zforce-unstable-if-unmarked
  # A library is never linked here, so the compiler's intrinsics can be empty.
  build - --crate-name compiler_builtins <<<'#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]'
  touch "$sysroot/complete"
fi

CARGO_TARGET_THUMBV7EM_NONE_EABIHF_RUSTFLAGS="--sysroot $sysroot" \
  cargo build --quiet -p shardlock-core --target $target

cargo test --quiet -p shardlock-core --test machine --test formats
