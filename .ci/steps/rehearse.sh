#!/usr/bin/env bash
# The README's main job on the real model: on the host, and on CUDA over the driver double.
set -euo pipefail
. .ci/python.sh

cargo build --quiet --release --workspace --bins
programs=${CARGO_TARGET_DIR:-target}/release
rehearse=("$programs/shardlock" rehearse examples/smollm2-ppo.toml --json --backend)

"$PYTHON" - <("${rehearse[@]}" host) <("$programs/over-double" 2 "${rehearse[@]}" cuda) <<'PYTHON'
import json
import sys
from pathlib import Path

host, cuda = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
for report in host, cuda:
    assert report["verdict"] == "ok", report
    for phase in report["measured_phases"]:
        assert 0.98 <= phase["measured_gpu_peak_bytes"] / phase["gpu_peak_bytes"] <= 1, phase
    assert report["measured_moved_bytes_per_step"] == report["moved_bytes_per_step"] > 0
    print(report["backend"], "verified", report["verified_bytes"], "bytes:", report["weights"])
assert cuda["driver_double"] and cuda["weights"] == host["weights"] != {}
PYTHON
