#!/usr/bin/env bash
# The installed wheel in the published ms-swift: today's with a real colocated vLLM, on one rank and
# on two, and the releases before and after the fix of its unsharded reload, over the driver double.
set -euo pipefail
. .ci/trainers.sh
. .ci/torch-cuda.sh

packages_of() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }

python=$(environment swift)
faulty=$(environment swift-4.4.2)
fixed=$(environment swift-4.5.0)
cuda=$(torch_over_double 2.11)
install_package "$python"
cargo build --quiet --locked --package shardlock-tests --bin over-double
over_double=${CARGO_TARGET_DIR:-$PWD/target}/debug/over-double

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Nothing below can find the checkout's copy of the package.
cp -r embed/python/{tests,pyproject.toml} "$scratch"
cd "$scratch"
export HF_DATASETS_CACHE=$scratch/datasets MODELSCOPE_CACHE=$scratch/modelscope
# The shared Python's huggingface_hub registers a plug-in that this environment's older one lacks.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
# If a package were missing, pytest would collect nothing, and fail.
"$python" -m pytest --quiet -p no:cacheprovider tests/with_swift

# Python reads no .pth file on PYTHONPATH, so here the switch comes in by ms-swift's own hook.
mkdir plugins && echo 'import shardlock.auto' >plugins/guard_plugin.py
shared=$(packages_of "$faulty"):$(packages_of "$python"):$scratch/tests/stand_ins

# start_up PYTHON NAME [VARIABLE=VALUE...]: that Python's ms-swift up to its first step, in NAME.log.
start_up() {
  env PYTHONPATH="$(packages_of "$1"):$shared" SHARDLOCK_GUARD=1 "${@:3}" \
    "$over_double" 2 "$cuda" tests/with_swift/swift_start_up.py "$scratch/$2" \
    --external_plugins "$scratch/$2/letters.py" plugins/guard_plugin.py \
    --fsdp fsdp2 --offload_model true --sleep_level 1 >"$2.log" 2>&1
}
# expect NAME PATTERN
expect() { grep --quiet "$2" "$1.log" || { cat "$1.log" && echo "missing: $2" && false; }; }

# With `--fsdp` alone ms-swift loads the model on the GPU. Under `accelerate launch`, on the host.
for launcher in swift accelerate; do
  variables=()
  [ $launcher = swift ] || variables=(ACCELERATE_USE_FSDP=true)
  start_up "$faulty" "faulty-$launcher" "${variables[@]}" &
  start_up "$fixed" "fixed-$launcher" "${variables[@]}" || { cat "fixed-$launcher.log" && false; }
  wait
  expect "faulty-$launcher" 'UnshardedReload: unsharded-reload: `onload actor'
  expect "fixed-$launcher" 'watching `rollout`'
  expect "fixed-$launcher" 'ms-swift 4.5.0 has 130 of 259 rows on cuda:0'
done
