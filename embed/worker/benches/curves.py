"""Print the held-out reward of examples/sums.toml over its steps, for three seeds.

Usage: python benches/curves.py target/debug/shardlock-train [TABLE.KEY=VALUE...]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = Path(__file__).resolve().parent.parent / "examples" / "sums.toml"


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def row(binary: str, seed: int, changes: list[str]) -> str:
    wall, cpu = time.monotonic(), cpu_seconds()
    with tempfile.TemporaryDirectory() as output:
        ours = [f"run.seed={seed}", f"run.output={output}"]
        subprocess.run([binary, SETTINGS, *changes, *ours], check=True)
        reports = map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())
    curve = [f"{it['held_out/reward']:.2f}" for it in reports if "held_out/reward" in it]
    times = [f"{time.monotonic() - wall:.0f} s", f"{cpu_seconds() - cpu:.0f} s"]
    return " | ".join(["", str(seed), *curve, *times, ""]).strip()


if __name__ == "__main__":
    for number in (1, 2, 3):
        print(row(sys.argv[1], number, sys.argv[2:]), flush=True)
