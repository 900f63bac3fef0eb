"""Times a guarded run and measures its memory, for the journal and for the budget.

The guard sees where things begin, and not where they end. So a piece of work lasts until the next
transition, and a move is timed only if the guard was asked before it and told after it. Time that
belongs to neither goes to the next piece of work. A pass with gradients, for example, is recorded
only once its backward begins, and both count as `backward`.
"""

import warnings
from collections.abc import Callable
from time import perf_counter

from .._interlock import Interlock
from . import gauge
from .measurements import Measurements

# The work whose memory the machine has a figure for.
_MEASURED = ("forward", "backward", "step", "sync", "generate")
_WORK = (*_MEASURED, "validate", "save", "resume", "reload")


class Evidence:
    def __init__(self, interlock: Interlock, is_on_cuda: Callable[[], bool]) -> None:
        self._is_on_cuda = is_on_cuda
        self.measurements: Measurements | None = None
        self._interlock, self._machine = interlock, interlock.machine
        # The work that is running, as far as can be told.
        self._work: str | None = None
        self._is_work_recorded = False
        self._announced: str | None = None
        self._read_at = perf_counter()
        # What has been measured, and is not in the journal yet.
        self._seconds = 0.0
        self._peaks: tuple[int, int, int] | None = None
        self._latest: gauge.Reading | None = None
        self._can_read = True
        # By model and verb, the most that the GPU needed beyond the parts in the ledger.
        self._beyond: dict[tuple[str, str], int] = {}
        # The peak that has just been read, the work that it was in, and the ledger's parts by then.
        self._lesson: tuple[int, str, int] | None = None

    def announce(self, transition: str) -> None:
        """`transition` is about to happen, and has not been judged yet."""
        self._measure()
        self._learn()
        self._announced = transition
        verb, _, target = transition.partition(" ")
        if verb in _WORK:
            # Unless it is recorded at once, a pass is the first half of an update.
            self._work = f"backward {target}" if verb == "forward" else transition
        if verb == "step":
            self._learn_floor()
            if self.measurements:
                self.measurements.end_step()

    def before_record(self, transition: str) -> float | None:
        """Returns how long `transition` took, if it is a move that was announced."""
        is_work = transition.partition(" ")[0] in _WORK
        if is_work and not self._is_work_recorded:
            return None
        is_timed = not is_work and transition == self._announced and not self._is_work_recorded
        seconds = self._measure()
        return seconds if is_timed else None

    def after_record(self, transition: str, seconds: float | None) -> None:
        self._learn()
        self._announced = None
        if transition.partition(" ")[0] in _WORK:
            self._work, self._is_work_recorded = transition, True
            return
        if seconds is not None:
            self._seconds -= seconds
        self._write(seconds)

    def finish(self) -> None:
        """Ends the work that is running."""
        self._measure()
        self._lesson = None
        self._interlock.flush()

    def running(self) -> str | None:
        """The move or the work that is under way."""
        is_moving = self._announced and self._announced.partition(" ")[0] not in _WORK
        return self._announced if is_moving else self._work

    def parts_bytes(self) -> int:
        """What the ledger has on the GPU for models and engines."""
        return self._machine.gpu_bytes() - self._interlock.job.floor

    def memory(self) -> gauge.Reading | None:
        """The latest reading."""
        return self._latest

    def _measure(self) -> float:
        """Takes in what happened since the last call, and returns how long that was."""
        before, self._read_at = self._read_at, perf_counter()
        seconds = self._read_at - before
        self._seconds += seconds
        if reading := self._read():
            self._take(reading)
        if self._is_work_recorded:
            self._write(self._seconds)
            self._seconds, self._work, self._is_work_recorded = 0.0, None, False
        return seconds

    def _read(self) -> gauge.Reading | None:
        is_wanted = self._interlock.has_journal or self._interlock.job.gpu_memory is not None
        try:
            return gauge.read() if is_wanted and self._can_read and self._is_on_cuda() else None
        except RuntimeError as error:  # A pluggable allocator has no statistics, for one.
            self._can_read = False
            warnings.warn(f"shardlock measures no more GPU memory: {error}", stacklevel=2)
            return None

    def _take(self, reading: gauge.Reading) -> None:
        previous, self._latest = self._latest or reading, reading
        if previous is reading:
            self._machine.note_gpu_size(reading.total)
        if self.measurements:
            self.measurements.note_outside(reading.outside)
        # What lies outside the allocator is known only at the two ends, and may have changed before
        # the peak or after it. The GPU surely held the smaller figure at the peak.
        outside = min(previous.outside, reading.outside)
        now = reading.reserved + reading.outside
        used = min(max(reading.peak_reserved + outside, now), reading.total)
        allocated, reserved, most = self._peaks or (0, 0, 0)
        self._peaks = (
            max(allocated, reading.peak_allocated),
            max(reserved, reading.peak_reserved),
            max(most, used),
        )
        if self._work:
            needed = reading.peak_allocated + self._within_budget(outside, reading.total)
            self._lesson = (needed, self._work, self.parts_bytes())

    def _write(self, seconds: float | None) -> None:
        if seconds is not None:
            self._machine.note_time(max(round(seconds * 1e6), 0))
        if self._peaks:
            self._machine.note_peaks(*self._peaks)
            self._peaks = None

    def _learn(self) -> None:
        """Gives the budget the working memory that the last reading showed."""
        if self._lesson is None:
            return
        (needed, work, parts_before), self._lesson = self._lesson, None
        verb, name = work.split()[:2]
        # A part that was moved by hand is noticed late, and is no working memory.
        beyond = needed - max(parts_before, self.parts_bytes())
        if verb == "backward" and self._machine.placement(f"{name}.grads") == "meta":
            # The machine charges the whole update for gradients, which its pass did without.
            beyond -= sum(it.grads for it in self._interlock.job.models if it.name == name)
        if verb in _MEASURED and beyond > self._beyond.get((name, verb), 0):
            self._beyond[name, verb] = beyond
            self._revise()

    def _learn_floor(self) -> None:
        """Before a step no activation is alive, and the ledger has just been brought up to date."""
        if self._latest is None:
            return
        outside = self._within_budget(self._latest.outside, self._latest.total)
        unexplained = self._latest.allocated + outside - self.parts_bytes()
        # A tensor that is in no part may be one that the guard is about to notice.
        floor = max(min(unexplained, outside), 0)
        if floor != self._interlock.job.floor:
            self._interlock.job.floor = floor
            self._revise()

    def _revise(self) -> None:
        job = self._interlock.job
        for model in job.models:
            for (name, verb), beyond in self._beyond.items():
                if name == model.name:
                    model.working[verb] = max(beyond - job.floor, 0)
        self._interlock.revise()

    def _within_budget(self, outside: int, total: int) -> int:
        """The part of the GPU that is beyond the budget may be another job's."""
        spare = max(total - (self._interlock.job.gpu_memory or total), 0)
        return min(outside, max(outside - spare, 0))
