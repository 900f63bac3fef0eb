#!/usr/bin/env bash
# The Python package: its lints, both ways to install it, and its tests against real PyTorch.
set -euo pipefail
. .ci/python.sh

root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# TRL and the tools go on top of the shared PyTorch.
tools=$SHARDLOCK_CI_CACHE/python-package
packages=(trl==1.20.0 torchao==0.18.0 pytest maturin)
if [ "$(cat "$tools/complete" 2>/dev/null)" != "${packages[*]}" ]; then
  "$PYTHON" -m venv --clear --system-site-packages "$tools"
  "$tools/bin/pip" install --quiet --no-compile "${packages[@]}"
  echo "${packages[*]}" >"$tools/complete"
fi

# Unoptimised, and beside the root workspace, whose dependencies are built already.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
export MATURIN_PEP517_ARGS='--profile dev' PYTHONPYCACHEPREFIX=$SHARDLOCK_CI_CACHE/pycache
export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE # Compiling PyTorch's Python in every process would double the time.
cd embed/python
cargo fmt --check
PYO3_PYTHON=$PYTHON cargo clippy --quiet --locked -- --deny warnings
"$tools/bin/python" -m mypy --no-error-summary --cache-dir "$SHARDLOCK_CI_CACHE/mypy-package"
"$tools/bin/maturin" build --quiet --interpreter "$PYTHON" --out "$scratch/wheels"

# Nothing below can find the checkout's copy of the package.
cp -r tests benches pyproject.toml "$scratch"
cd "$scratch"
# Python itself imports this codec to read any .pth file.
state='import encodings.utf_8_sig, sys; print(sorted(sys.modules), len(sys.meta_path))'
for source in wheels/*-abi3-*.whl "git+file://$root#subdirectory=embed/python"; do
  "$PYTHON" -m venv --clear --without-pip clean
  before=$(clean/bin/python -c "$state")
  "$PYTHON" -m pip --python clean/bin/python install --quiet "$source"
  # Installing it changes nothing in any Python process, until the switch is on.
  clean/bin/python -c "$state" 2>&1 | diff - <(echo "$before")
  SHARDLOCK_GUARD=0 clean/bin/python -c "$state" 2>&1 | diff - <(echo "$before")
  SHARDLOCK_GUARD=1 clean/bin/python -c 'import sys; assert "shardlock.auto" in sys.modules'
  clean/bin/shardlock check tests/jobs/grpo.toml >/dev/null
  clean/bin/python -c 'import shardlock; assert shardlock.plan("tests/jobs/grpo.toml").verdict == "ok"'
done

"$tools/bin/pip" install --quiet --target installed wheels/*.whl
export PYTHONPATH=$scratch/installed SHARDLOCK_CHECKOUT=$root
# Tests that need these would only be skipped.
"$tools/bin/python" -c 'import datasets, peft, shardlock.trl, torchao, trl.generation.vllm_generation'
"$tools/bin/python" -m pytest --quiet -p no:cacheprovider
# It counts bytes, and fails if it misses its target. They move in the same proportions with fewer layers.
"$tools/bin/python" benches/bench.py drive --layers 2 --tokens 8
