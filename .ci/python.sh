# Sourced by the steps that need Python. Installs it once and sets $PYTHON.
# The product and its tests need none of this: it runs PyTorch as the peer that we compare with.

. "$(dirname "${BASH_SOURCE[0]}")/cache.sh" || return
PYTHON=$SHARDLOCK_CI_CACHE/python/bin/python

if [ ! -e "$SHARDLOCK_CI_CACHE/python/complete" ]; then
  rm -rf "${SHARDLOCK_CI_CACHE:?}/python"
  micromamba create --quiet --yes --prefix "$SHARDLOCK_CI_CACHE/python" --channel conda-forge \
    python=3.12 'pytorch-cpu=2.13' pip
  "$PYTHON" -m pip install --quiet --root-user-action ignore \
    transformers==5.27.1 peft==0.22.0 safetensors ruff mypy
  touch "$SHARDLOCK_CI_CACHE/python/complete"
fi
