#!/usr/bin/env bash
# A trainer runs under torchrun and resumes alone; transformers and PEFT load what it exports.
set -euo pipefail
. .ci/python.sh

cargo build --quiet --workspace --bins --example train
HF_HUB_OFFLINE=1 "$PYTHON" tests/peers/exports.py "${CARGO_TARGET_DIR:-target}/debug"
