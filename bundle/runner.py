"""Tests and times shardlock on this machine's GPU, and writes one JSON file."""

import argparse
import importlib.util
import json
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle import table, targets
from bundle.parts import PARTS, Part
from bundle.privacy import Scrubber
from bundle.session import ROOT, Failed, Json, Session, Skipped, TimedOut

NAMES = [part.name for part in PARTS]
STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def part_name(text: str) -> str:
    if text not in NAMES:
        raise argparse.ArgumentTypeError(
            f"there is no part {text!r}; choose from {' '.join(NAMES)}"
        )
    return text


def limit(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition("=")
    with suppress(ValueError):
        if 0 < float(seconds) < math.inf:
            return part_name(name), float(seconds)
    raise argparse.ArgumentTypeError(f"write a part and its seconds, as doctor=120, not {text!r}")


def parse_arguments() -> argparse.Namespace:
    listed = ", ".join(f"{part.name} ({part.seconds_max} s)" for part in PARTS)
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Parts and limits: {listed}.")
    add = parser.add_argument
    add("parts", nargs="*", type=part_name, metavar="PART", help="run only these, and `machine`")
    add("--skip", action="append", default=[], type=part_name, metavar="PART", help="leave it out")
    add("--limit", action="append", default=[], type=limit, metavar="PART=SECONDS")
    add("--small", action="store_true", help="tiny sizes, which only show that the parts run")
    add("--out", type=Path, default=Path("shardlock-result.json"), help="default: %(default)s")
    return parser.parse_args()


class Run:
    def __init__(self, parts: list[Part], small: bool, path: Path) -> None:
        self.path, self.start, self.scrubber = path, time.monotonic(), Scrubber(ROOT)
        self.result: Json = {
            "format": 1,
            "bundle": json.loads((ROOT / "manifest.json").read_text()),
            "date": time.strftime("%Y-%m-%d", time.gmtime()),
            "small": small,
            "finished": False,
            "seconds": 0,
            "targets": [],
            "parts": {part.name: {"status": "not run", "figures": {}} for part in parts},
        }

    def save(self) -> Json:
        """Replaces the file in one step, so that it is whole whenever the run is killed."""
        self.result["seconds"] = round(time.monotonic() - self.start, 1)
        self.result["targets"] = targets.judge(self.result)
        shared: Json = self.scrubber.scrub(self.result)
        draft = self.path.with_name(self.path.name + ".new")
        draft.write_text(json.dumps(shared, indent=1) + "\n")
        draft.replace(self.path)
        return shared

    def run_part(self, part: Part, deadline: float) -> None:
        entry, start = self.result["parts"][part.name], time.monotonic()
        entry |= {"status": "running", "seconds_max": round(deadline - start, 1)}
        self.save()
        with tempfile.TemporaryDirectory(prefix="shardlock-", ignore_cleanup_errors=True) as folder:
            machine = self.result["parts"]["machine"]["figures"]
            session = Session(
                Path(folder), deadline, self.result["small"], machine, entry["figures"]
            )
            status, reason = "interrupted", None
            try:
                part.run(session)
                status = "passed"
            except Failed as error:
                status, reason = "failed", str(error)
            except Skipped as error:
                status, reason = "skipped", str(error)
            except TimedOut as error:
                status, reason = "timed out", str(error)
            except Exception:  # noqa: BLE001 (an unforeseen report must not stop the other parts)
                status, reason = "failed", traceback.format_exc(limit=-2)
            finally:
                seconds = round(time.monotonic() - start, 1)
                entry |= {"status": status, "reason": reason, "seconds": seconds}
                entry["log"] = session.log_tail()
                self.save()
        say(f"{part.name}: {status} in {seconds} s" + (f": {reason}" if reason else ""))


def say(line: str) -> None:
    # A closed terminal is no reason to lose a run.
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def interrupt(*_: object) -> None:
    # A second signal must not cut short the ending of the part's processes.
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextmanager
def bytecode_kept() -> Iterator[None]:
    """Where PyTorch was installed without bytecode, lets only the first part spend time on it."""
    torch = importlib.util.find_spec("torch")
    with tempfile.TemporaryDirectory(prefix="shardlock-", ignore_cleanup_errors=True) as folder:
        if torch and torch.cached and not os.path.exists(torch.cached):
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
            os.environ.setdefault("PYTHONPYCACHEPREFIX", folder)
        yield


@bytecode_kept()
def main() -> int:
    arguments = parse_arguments()
    names = {"machine"} | set(arguments.parts or NAMES) - set(arguments.skip)
    parts = [part for part in PARTS if part.name in names]
    run = Run(parts, arguments.small, arguments.out)
    try:
        if arguments.out.exists() and not arguments.out.is_file():
            raise OSError("it is not a file")
        run.save()
    except OSError as error:
        say(f"error: cannot write {arguments.out}: {error}; give --out another path")
        return BAD_INPUT
    for number in STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)

    # Each deadline counts from the start, so the whole run is never longer than the limits' sum.
    deadline, limits = run.start, dict(arguments.limit)
    try:
        for part in parts:
            if part.name in limits:
                deadline = time.monotonic() + limits[part.name]
            else:
                deadline += part.seconds_max
            run.run_part(part, deadline)
    except KeyboardInterrupt:
        say(f"stopped; {arguments.out} has what was done")
        return INTERRUPTED
    run.result["finished"] = True
    result = run.save()
    print(table.summary(result))
    say(f"wrote {arguments.out}")
    statuses = {entry["status"] for entry in result["parts"].values()}
    missed = any(target["verdict"] == "missed" for target in result["targets"])
    return FAILED if missed or statuses - {"passed", "skipped"} else 0
