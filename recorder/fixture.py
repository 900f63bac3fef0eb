"""Records the launches of cases.py into the fixture, and prints its table of fragmentation."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from cases import CASES

ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "cli/tests/runs/recordings.jsonl"

Recording = dict[str, Any]


def record(name: str) -> Recording:
    framework, options, settings = CASES[name]
    words = {"options": options.split(), "settings": settings.split()}
    with tempfile.NamedTemporaryFile() as out:
        command = ["recorder/record", framework, "--json", out.name, *words["options"]]
        subprocess.run([*command, *words["settings"]], cwd=ROOT, check=True)
        return {"name": name, "framework": framework, **words, "phases": json.load(out)}


def stored() -> dict[str, Recording]:
    return {it["name"]: it for it in map(json.loads, FIXTURE.read_text().splitlines())}


def store(recording: Recording) -> None:
    recordings = stored() | {recording["name"]: recording}
    lines = [json.dumps(recordings[name]) + "\n" for name in CASES if name in recordings]
    FIXTURE.write_text("".join(lines))


def print_fragmentation() -> None:
    print("| Case | Peak | Transient | Fails with | Runs with | Of the transient | Pinned |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, recording in stored().items():
        if "--squeeze" not in recording["options"]:
            continue
        phases = recording["phases"]
        update = [it for it in phases if it["name"].startswith("update")][-1]
        capped = [it for it in phases if it["name"].startswith("capped")]
        peak = update["peak_allocated"]
        transient = peak - update["before"]
        runs = min(it["peak_reserved"] for it in [update, *capped]) - peak
        outcome, *_, cap = phases[-1]["name"].split()
        fails = f"{int(cap) - peak:,}" if outcome == "failed" else ""
        figures = f"{peak:,} | {transient:,} | {fails} | {runs:,} | {runs / transient:.1%}"
        print(f"| `{name}` | {figures} | {update['kept'] - update['allocated']:,} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and store nothing")
    parser.add_argument("names", nargs="*", choices=[*CASES, "all", []], metavar="CASE|all")
    options = parser.parse_args()
    for name in CASES if "all" in options.names else options.names:
        recording = record(name)
        if not options.check:
            store(recording)
        elif recording != stored().get(name):
            sys.exit(f"{name} differs from its line of {FIXTURE}; without --check it is stored")
    if options.check:
        print("the recordings are those of the fixture")
    else:
        print_fragmentation()


if __name__ == "__main__":
    main()
