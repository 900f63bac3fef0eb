"""Reads PyTorch's allocator around each phase, and names the tensors behind a figure."""

import argparse
import collections
import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

MIB = 2**20
# Frames that say how a tensor was made, and not what it is for.
PLUMBING = re.compile(r"torch/(nn/|_ops|_tensor|utils/_|_dynamo|_compile|autograd/)|arithmetic")


@dataclasses.dataclass
class Phase:
    """In MiB. `kept` is what would stay reserved if the cache were emptied at the phase's end."""

    name: str
    before: int  # Allocated as it began.
    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int
    kept: int
    retries: int  # How often the allocator had to give its cache back to go on.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mean-tokens", type=int, required=True, help="of prompt and response")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--holders", action="store_true", help="name what each peak is made of")
    parser.add_argument("--snapshot", metavar="FILE", help="write PyTorch's memory snapshot there")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the phases there too")


class Meter:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.phases: list[Phase] = []
        self._name: str | None = None  # Of the phase in progress.
        self._allocated_before = 0
        self._snapshot_before: dict[str, Any] | None = None
        if options.holders or options.snapshot:
            torch.cuda.memory._record_memory_history(context="alloc", stacks="python")
        print(f"{'MiB':<18}", *(f"{field.name:>14}" for field in dataclasses.fields(Phase)[1:]))

    def squeeze(self, prepare: Callable[[], None], update: Callable[[], None]) -> None:
        """Repeats an update with ever less room above its peak allocated, until it fails.

        It cannot bisect, because FSDP does not recover from a failed pass.
        """
        last = [phase for phase in self.phases if phase.name.startswith("update")][-1]
        total = torch.cuda.mem_get_info()[1]
        transient = last.peak_allocated - last.before
        room = last.peak_reserved - last.peak_allocated
        while room > transient // 50:
            room = room * 2 // 3
            capacity = last.peak_allocated + room
            prepare()
            torch.cuda.empty_cache()  # The cap would not apply to what is reserved already.
            torch.cuda.set_per_process_memory_fraction(capacity * MIB / total)
            try:
                with self.phase(f"capped at {capacity}"):
                    update()
            except torch.OutOfMemoryError:
                self._name = f"failed at {capacity}"
                self.end()
                return
            torch.cuda.set_per_process_memory_fraction(1.0)
            room = min(room, self.phases[-1].peak_reserved - last.peak_allocated)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.begin(name)
        yield
        self.end()

    def begin(self, name: str) -> None:
        """Ends the phase in progress, if there is one, and begins the next."""
        self.end()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        self._name, self._allocated_before = name, torch.cuda.memory_allocated()
        self._snapshot_before = _snapshot() if self._options.holders else None

    def end(self) -> None:
        if self._name is None:
            return
        name, self._name = self._name, None
        torch.cuda.synchronize()
        stats = torch.cuda.memory_stats()
        sizes = {
            "before": self._allocated_before,
            "allocated": stats["allocated_bytes.all.current"],
            "peak_allocated": stats["allocated_bytes.all.peak"],
            "reserved": stats["reserved_bytes.all.current"],
            "peak_reserved": stats["reserved_bytes.all.peak"],
            "kept": sum(map(_kept_bytes, torch.cuda.memory_snapshot())),
        }
        mib = {key: round(size / MIB) for key, size in sizes.items()}
        phase = Phase(name, **mib, retries=stats["num_alloc_retries"])
        self.phases.append(phase)
        print(f"{name:<18}", *(f"{n:>14}" for n in dataclasses.astuple(phase)[1:]), flush=True)
        if self._snapshot_before:
            _print_holders(self._snapshot_before, _snapshot())
        if self._options.snapshot:
            torch.cuda.memory._dump_snapshot(self._options.snapshot)
        if self._options.json:
            self._options.json.write_text(json.dumps([vars(it) for it in self.phases]))


def _kept_bytes(segment: dict[str, Any]) -> int:
    """What `empty_cache` would leave of a segment. Calling it would change the later phases."""
    live = [block for block in segment["blocks"] if block["state"] == "active_allocated"]
    if not segment["is_expandable"]:
        return int(segment["total_size"]) if live else 0
    page = (2 if segment["segment_type"] == "small" else 20) * MIB
    pages: set[int] = set()
    for block in live:
        start = block["address"] - segment["address"]
        pages.update(range(start // page, (start + block["size"] - 1) // page + 1))
    return len(pages) * page


def _snapshot() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot())


def _print_holders(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Replays the allocator's trace from the phase's start to its peak, and then to its end."""
    live = {
        block["address"]: (block["requested_size"], block["frames"])
        for segment in before["segments"]
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    total = peak = sum(size for size, _ in live.values())
    at_peak = dict(live)
    for event in after["device_traces"][0][len(before["device_traces"][0]) :]:
        if event["action"] == "alloc":
            live[event["addr"]] = (event["size"], event["frames"])
            total += event["size"]
            if total > peak:
                peak, at_peak = total, dict(live)
        elif event["action"] == "free_requested":
            total -= live.pop(event["addr"])[0]
    for title, tensors in (("at the peak", at_peak), ("at the end", live)):
        sizes = collections.defaultdict(list)
        for size, frames in tensors.values():
            sizes[_origin(frames)].append(size)
        for origin, group in sorted(sizes.items(), key=lambda item: -sum(item[1])):
            if sum(group) >= 30 * MIB:
                print(f"    {title}: {sum(group) // MIB:>6} MiB in {len(group):>4}  {origin}")


def _origin(frames: list[dict[str, Any]]) -> str:
    telling = [frame for frame in frames if not PLUMBING.search(frame["filename"])]
    places = [f"{it['name']} ({Path(it['filename']).name}:{it['line']})" for it in telling[:3]]
    return " < ".join(places) or "autograd's thread"
