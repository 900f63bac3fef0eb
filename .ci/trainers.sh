# Sourced by the steps that run the Python package beside published trainers and engines.

. "$(dirname "${BASH_SOURCE[0]}")/python.sh" || return
SHARDLOCK_PACKAGE=$(cd "$(dirname "${BASH_SOURCE[0]}")/../embed/python" && pwd)

# Nothing reports home, and nothing listens beyond this machine.
export GLOO_SOCKET_IFNAME=lo VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 WANDB_MODE=disabled
export RAY_USAGE_STATS_ENABLED=0 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
export OMP_NUM_THREADS=1 PYTHONPYCACHEPREFIX=$SHARDLOCK_CI_CACHE/pycache
unset PYTHONDONTWRITEBYTECODE # Compiling PyTorch's Python in every process would double the time.

# environment NAME
#
# Installs exactly the packages of embed/python/tests/environments/NAME.txt on top of the shared
# PyTorch, and prints the path of that Python. It is made again when the list changes.
environment() (
  list=$SHARDLOCK_PACKAGE/tests/environments/$1.txt
  folder=$SHARDLOCK_CI_CACHE/environment-$1
  # Each line checks its own status, because `set -e` does not reach into `$(...)`.
  exec 9>"$folder.lock" && flock 9 || exit
  if ! cmp --silent "$list" "$folder/installed.txt"; then
    "$PYTHON" -m venv --clear --system-site-packages "$folder" >&2 || exit
    "$folder/bin/pip" install --quiet --no-compile --no-deps --requirement "$list" >&2 || exit
    cp "$list" "$folder/installed.txt" || exit
  fi
  echo "$folder/bin/python"
)

# install_package PYTHON...
#
# Builds the wheel, unoptimised and beside the root workspace, and installs it as a user would.
install_package() (
  wheels=$(mktemp -d)
  trap 'rm -rf "$wheels"' EXIT
  export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$SHARDLOCK_PACKAGE/../../target}
  export MATURIN_PEP517_ARGS='--profile dev'
  "$PYTHON" -m pip wheel --quiet --no-deps --wheel-dir "$wheels" "$SHARDLOCK_PACKAGE" || exit
  for python in "$@"; do
    "$python" -m pip install --quiet --no-deps --force-reinstall "$wheels"/*.whl || exit
  done
)
