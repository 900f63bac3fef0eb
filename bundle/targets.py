"""Judges a result's figures against the project's targets for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from bundle.session import Json

# One figure for each comparison, with None for a comparison that did not finish.
Figures = list[float | None]


@dataclass(frozen=True)
class Target:
    name: str
    bound: float
    is_upper_bound: bool
    figures: Callable[[Json], Figures]


def speeds(parts: Json, kind: str, pairs: list[tuple[str, str]]) -> Figures:
    """Our speed as a share of the peer's, for each pair of a work and a peer."""
    rows = parts["benchmarks"]["figures"][kind]["rows"]
    found = {(row["work"], row["peer"]): row["peer_seconds"] / row["seconds"] for row in rows}
    return [found.get(pair) for pair in pairs]


def moves(parts: Json) -> Figures:
    peers = "a flat copy", "torch, flat"
    return speeds(parts, "moves", [(way, peer) for way in ("offload", "onload") for peer in peers])


def both_ways(parts: Json) -> Figures:
    peers = "two flat copies", "torch, two flat"
    return speeds(parts, "moves", [("both ways", peer) for peer in peers])


def python_moves(parts: Json) -> Figures:
    return [
        parts["python-moves"]["figures"]["moves"][way]["ratio"] for way in ("offload", "onload")
    ]


def python_both_ways(parts: Json) -> Figures:
    return [parts["python-moves"]["figures"]["moves"]["both"]["ratio"]]


def casts(parts: Json) -> Figures:
    works = "fp32 to bf16", "bf16 to fp32", "fp32 to fp16", "fp16 to fp32"
    return speeds(parts, "casts", [(work, "torch, copy_") for work in works])


def adamw(parts: Json) -> Figures:
    pairs = [("clip and step", "torch, fused"), ("step", "torch, fused flat")]
    return speeds(parts, "adamw", pairs)


def memory_errors(parts: Json) -> Figures:
    rows = [row for row in parts["memory"]["figures"]["shapes"] if "skipped" not in row]
    kinds = "forward", "train"
    return [abs(row[kind]["error"]) if kind in row else None for row in rows for kind in kinds]


TARGETS = [
    Target("Moves, against a plain pinned copy", 0.95, False, moves),
    Target("Both directions at once, against two plain copies", 0.90, False, both_ways),
    Target("Python's moves, against a plain pinned copy", 0.95, False, python_moves),
    Target("Python's two directions, against two plain copies", 0.90, False, python_both_ways),
    Target("Casts, against PyTorch's `copy_`", 1.0, False, casts),
    Target("AdamW, against PyTorch's fused AdamW", 1.0, False, adamw),
    Target("The memory model's error, against `max_memory_allocated`", 0.02, True, memory_errors),
]


def why_not_judged(result: Json) -> str | None:
    machine = result["parts"]["machine"]["figures"]
    if machine.get("driver_double"):
        return "the driver double stood in for the GPU"
    if not machine.get("gpus"):
        return "no GPU was found"
    if result["small"]:
        return "the sizes were small"
    return None


def judge(result: Json) -> list[Json]:
    """A target is met only if all its comparisons ran, on a GPU, and the worst is within bounds."""
    verdicts = []
    for target in TARGETS:
        try:
            figures = target.figures(result["parts"])
        except KeyError:
            figures = []
        known = [figure for figure in figures if figure is not None]
        worst = (max if target.is_upper_bound else min)(known) if known else None
        reason = why_not_judged(result)
        if reason:
            verdict = "not judged"
        elif worst is not None and (
            worst > target.bound if target.is_upper_bound else worst < target.bound
        ):
            verdict = "missed"
        elif not known or None in figures:
            verdict, reason = "not judged", "not all of it was measured"
        else:
            verdict = "met"
        bound = {"at_most" if target.is_upper_bound else "at_least": target.bound}
        verdicts.append(
            {"target": target.name, **bound, "worst": worst, "verdict": verdict, "reason": reason}
        )
    return verdicts
