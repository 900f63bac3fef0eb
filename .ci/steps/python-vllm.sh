#!/usr/bin/env bash
# `Placement` and the guard with the published vLLM and Ray, on the CPU.
set -euo pipefail
. .ci/trainers.sh

python=$(environment vllm)
install_package "$python"

# Nothing below can find the checkout's copy of the package.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r embed/python/tests embed/python/pyproject.toml "$scratch"
cd "$scratch"

# The tests would only be left out without these.
"$python" -m pip show --quiet vllm
"$python" -m pip show --quiet ray
"$python" -m pytest --quiet -p no:cacheprovider tests/real_engines
