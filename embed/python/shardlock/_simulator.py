"""Every rank of a job, with no real bytes and with faults on request."""

from collections.abc import Callable, Iterable, Mapping

from . import _native
from ._interlock import StrPath, as_violation
from ._job import count


class Simulator:
    """Runs the transitions that your loop would make, on the job of a job file.

    Everything starts on meta. A mistake in the loop raises a `Violation`, and changes nothing.
    What goes wrong on the simulated cluster raises `errors.Fault`.

    Args:
        overrides: Keys of the job file, as "cluster.gpus=16".
        seed: Decides where faults strike, so a failing run can be repeated.
        faults: The chance of each kind in a transition, as {"failed-allocation": 0.01}.
    """

    def __init__(
        self,
        job: StrPath,
        /,
        *overrides: str,
        seed: int = 0,
        faults: Mapping[str, float] | None = None,
    ) -> None:
        self._native = _native.Simulator(job, list(overrides), count("seed", seed, most=2**64 - 1))
        self._native.set_faults(list((faults or {}).items()))

    @property
    def ranks(self) -> int:
        return self._native.ranks()

    def run(self, *transitions: str) -> None:
        """Runs each transition in turn on all ranks."""
        for transition in transitions:
            if refusal := self._native.run(transition):
                raise as_violation(transition, refusal)

    def run_each(self, program: Callable[[int], Iterable[str]]) -> None:
        """Runs `program(rank)` on each rank, for loops in which ranks may differ."""
        programs = [list(program(rank)) for rank in range(self.ranks)]
        if refusal := self._native.run_each(programs):
            raise as_violation("each rank's program", refusal)

    def inject(self, fault: str, rank: int = 0) -> None:
        """Makes `fault` strike the next transition that it can."""
        self._native.inject(fault, count("rank", rank, most=self.ranks - 1))

    def restart(self) -> None:
        """Starts every rank again with empty memory, as after a dead rank."""
        self._native.restart()

    def holdings(self) -> dict[str, int]:
        """Bytes on a GPU, by holder."""
        return dict(self._native.holdings())

    def journal(self, rank: int = 0) -> bytes:
        """What `replay` reads."""
        return self._native.journal(count("rank", rank, most=self.ranks - 1)) or b""
