"""Corrects an engine's sizes from the GPU's free memory, around its sleeps and wakes."""

from collections.abc import Iterable

from .._interlock import Interlock
from .._job import Model
from .._torch.ranks import Ranks
from .gpu_memory import GpuMemory

# A smaller difference is rounding, and not worth a new plan.
_TOLERANCE_BYTES = 32 * 2**20


class EngineSizes:
    def __init__(self, interlock: Interlock, ranks: Ranks, memory: GpuMemory) -> None:
        self._interlock, self._ranks, self._memory = interlock, ranks, memory

    def first_floor(self, spec: Model, awake_parts: Iterable[str]) -> int:
        """The floor of an engine that the machine does not have yet."""
        known = self._engines_bytes() + _bytes_of(spec, awake_parts)
        return _significant(self._memory.unexplained(known, is_new_engine=True))

    def correct(self, spec: Model, parts: list[str], change: int) -> bool:
        """Call it after `parts` woke or slept, and the GPU gained or lost `change` bytes.

        Returns whether a size has changed.
        """
        has_slept = self._interlock.machine.placement(f"{spec.name}.{parts[0]}") != "card"
        excess = _significant((-change if has_slept else change) - _bytes_of(spec, parts))
        floor = spec.floor
        if has_slept:
            # What the sleep freed beyond its parts had been taken for the floor.
            floor = max(floor - excess, 0)
            known = self._engines_bytes() - spec.floor + floor
            floor += _significant(self._memory.unexplained(known, is_new_engine=False))
        excess, floor = self._ranks.agree(f"the sizes of {spec.name}", [excess, floor])
        has_changed = excess > 0 or floor != spec.floor
        spec.floor = floor
        if "kv" in parts:
            spec.kv += excess
        else:
            spec.weights = (spec.weights[0] + excess, spec.weights[1] + excess)
        return has_changed

    def _engines_bytes(self) -> int:
        placement, held = self._interlock.machine.placement, 0
        for spec in self._interlock.job.models:
            if spec.serves is not None:
                awake = (p for p in ("weights", "kv") if placement(f"{spec.name}.{p}") == "card")
                held += spec.floor + _bytes_of(spec, awake)
        return held


def _bytes_of(spec: Model, parts: Iterable[str]) -> int:
    return sum(spec.kv if part == "kv" else spec.weights[1] for part in parts)


def _significant(size: int) -> int:
    return size if size > _TOLERANCE_BYTES else 0
