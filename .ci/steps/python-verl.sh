#!/usr/bin/env bash
# The switch in the published verl and Trinity-RFT, on a CPU and on loopback.
set -euo pipefail
. .ci/trainers.sh
. .ci/torch-cuda.sh

verl=$(environment verl)
trinity=$(environment trinity)
cuda=$(torch_over_double 2.11) # The release that verl asks for.
cargo build --quiet --locked --package shardlock-tests --bin over-double
over_double=${CARGO_TARGET_DIR:-$PWD/target}/debug/over-double
install_package "$verl" "$trinity"
# The tests would skip what is missing.
"$verl" -c 'from importlib.metadata import version; version("verl"), version("vllm")'
"$trinity" -c 'from importlib.metadata import version; version("verl"), version("trinity-rft")'

cd embed/python/tests/with_verl
# The shared packages name a plug-in that these older releases of them lack.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
pytest=(-m pytest --quiet --disable-warnings -p no:cacheprovider)

# A driver starts its processes one after another, so it keeps only one core busy.
{ "$verl" "${pytest[@]}" test_verl_driver.py && "$trinity" "${pytest[@]}" test_trinity.py; } &
drivers=$!
status=0
"$verl" "${pytest[@]}" test_verl_engines.py test_verl_rollouts.py || status=$?
packages=$("$verl" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
log=$(PYTHONPATH=$packages:$PWD/../stand_ins VERL_USE_EXTERNAL_MODULES=verl_cpu \
  "$over_double" 1 "$cuda" verl_on_cuda.py 2>&1) && tail -n 1 <<<"$log" || {
  echo "$log"
  status=1
}
wait "$drivers"
exit "$status"
