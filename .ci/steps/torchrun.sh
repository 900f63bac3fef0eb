#!/usr/bin/env bash
# Two real processes, started by the real torchrun, find each other and conform over the double.
set -euo pipefail
. .ci/python.sh

tests=$(cargo test --quiet -p shardlock-tests --test cuda --no-run --message-format json |
  grep -o '"executable":"[^"]*/deps/cuda-[^"]*"' | cut -d '"' -f 4)
port=$("$PYTHON" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')

# The variable tells the test that it is already over the double.
output=$(SHARDLOCK_DOUBLE_TEST=1 OMP_NUM_THREADS=1 \
  cargo run --quiet -p shardlock-tests --bin over-double -- 2 \
  "$PYTHON" -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port "$port" \
  --no-python "$tests" --exact doctor::examines_a_launch_of_two_processes) || { echo "$output"; exit 1; }
[ "$(grep -o ' 1 passed' <<<"$output" | wc -l)" = 2 ] || { echo "$output"; exit 1; }
