"""Learns a loop's cycle from the blocks that it runs, so that nobody has to declare it."""

from collections.abc import Mapping

_BLOCKS_MAX = 64


class Cycle:
    """A block is known by its main transition: `generate E`, `forward M` or `backward M`."""

    def __init__(self) -> None:
        self._lap: list[str] = []
        self._has_stepped = False
        self._last_lap: list[str] = []
        self._work: list[str] = []
        self._position = 0

    def enter(self, block: str) -> tuple[bool, bool]:
        """Returns whether this block begins a lap, and whether that changed the cycle."""
        generations = (seen for seen in self._lap if seen.startswith("generate "))
        is_first = self._has_stepped and block == next(generations, self._lap[0])
        has_changed = is_first and self._lap != self._last_lap
        if is_first:
            self._last_lap, self._position = self._lap, 0
        begins = is_first or not self._lap
        if is_first or len(self._lap) >= _BLOCKS_MAX:
            self._lap, self._has_stepped = [], False
        if self._lap[-1:] != [block]:  # Micro-batches are one piece of work.
            self._lap.append(block)
        return begins, has_changed

    def note_step(self) -> None:
        self._has_stepped = True

    def lay_out(self, served: Mapping[str, str]) -> tuple[list[str], int]:
        """The last whole lap as the scheduler takes it, and where nothing may move."""
        self._work, unbroken = [], 0
        synced: set[str] = set()
        for block in self._last_lap:
            verb, name = block.split()[:2]
            if verb == "generate" and name in served and name not in synced:
                synced.add(name)
                self._work.append(f"sync {served[name]} {name}")
            self._work.append(block)
            if verb == "backward":
                synced -= {engine for engine, actor in served.items() if actor == name}
                # A block may go back to `backward` after its `step`, so they share a placement.
                unbroken |= 1 << len(self._work)
                self._work.append(f"step {name}")
        return self._work, unbroken % 2**64

    def abandon_plan(self) -> None:
        self._work = []

    def slot(self, work: str) -> int | None:
        """Where the plan next has `work`."""
        slots = [slot for slot, planned in enumerate(self._work) if planned == work]
        if not slots:
            return None
        self._position = next((slot for slot in slots if slot >= self._position), slots[0])
        return self._position
