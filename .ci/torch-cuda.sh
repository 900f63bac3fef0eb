# Sourced by the steps that run PyTorch's CUDA build with no GPU.
#
#   python=$(torch_over_double 2.11)
#   over-double 1 "$python" -c 'import torch; print(torch.ones(1).cuda())'
#
# The driver double is then both the CUDA driver and the CUDA runtime. See tests/torch-cuda.

. "$(dirname "${BASH_SOURCE[0]}")/python.sh" || return
SHARDLOCK_TORCH_CUDA=$(cd "$(dirname "${BASH_SOURCE[0]}")/../tests/torch-cuda" && pwd)

# Installs that release once, and prints the path of its Python.
torch_over_double() (
  case ${1-} in
    2.11 | 2.13) ;;
    *) echo "usage: torch_over_double 2.11|2.13" >&2 && exit 2 ;;
  esac
  folder=$SHARDLOCK_CI_CACHE/torch-cuda-$1
  script=$SHARDLOCK_TORCH_CUDA/stub_libraries.py
  # Each line checks its own status, because `set -e` does not reach into `$(...)`.
  exec 9>"$folder.lock" && flock 9 || exit
  if [ ! -e "$folder/complete" ]; then
    # transformers, PEFT and PyTorch's pure dependencies come from the shared Python.
    "$PYTHON" -m venv --clear --system-site-packages "$folder" >&2 || exit
    install=("$folder/bin/pip" install --quiet --no-compile)
    "${install[@]}" pytest >&2 || exit
    "${install[@]}" --no-deps --ignore-installed "torch==$1.0" >&2 || exit
    touch "$folder/complete"
  fi
  if ! cmp --silent "$script" "$folder/stubbed-by"; then
    "$folder/bin/python" "$script" >&2 && cp "$script" "$folder/stubbed-by" || exit
  fi
  echo "$folder/bin/python"
)
