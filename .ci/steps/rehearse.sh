#!/usr/bin/env bash
# The README's main job on the real model: on the host, and on CUDA over the driver double.
# With whole parts in a written schedule, it must end with the same weights.
set -euo pipefail
. .ci/python.sh

cargo build --quiet --release --workspace --bins
programs=${CARGO_TARGET_DIR:-target}/release
rehearse=("$programs/shardlock" rehearse --json --backend)
main=examples/smollm2-planned.toml
written=$("${rehearse[@]}" host examples/smollm2-ppo.toml)

"$PYTHON" - <(echo "$written") <("${rehearse[@]}" host $main) \
  <("$programs/over-double" 2 "${rehearse[@]}" cuda $main) <<'PYTHON'
import json
import sys
from pathlib import Path

written, host, cuda = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
for report in written, host, cuda:
    assert report["verdict"] == "ok", report
    for phase in report["measured_phases"]:
        assert 0.98 <= phase["measured_gpu_peak_bytes"] / phase["gpu_peak_bytes"] <= 1, phase
    assert report["measured_moved_bytes_per_step"] == report["moved_bytes_per_step"] > 0
    print(report["backend"], "verified", report["verified_bytes"], "bytes:", report["weights"])
assert cuda["driver_double"] and cuda["weights"] == host["weights"] == written["weights"] != {}
assert host["moved_bytes_per_step"] < written["moved_bytes_per_step"]
PYTHON
