#!/usr/bin/env bash
# The installed wheel in the published TRL, with a real colocated vLLM, on one rank and on two.
set -euo pipefail
. .ci/trainers.sh

python=$(environment vllm)
install_package "$python"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Nothing below can find the checkout's copy of the package.
cp -r embed/python/{tests,pyproject.toml} "$scratch"
"$python" launch/tests/trl_losses.py
cd "$scratch"
# If a package were missing, pytest would collect nothing, and fail.
"$python" -m pytest --quiet -p no:cacheprovider tests/with_trl
