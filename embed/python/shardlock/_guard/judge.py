"""What a guard does with a verdict: raise, or warn and go on."""

import warnings
from collections.abc import Callable, Collection, Mapping

from .._interlock import BY_RULE, Interlock, StrPath
from .._job import Job
from .._torch.ranks import Ranks
from .._wording import under_switch
from ..errors import InputError, RanksDiverge, Violation, ViolationWarning
from . import exhaustion
from .evidence import Evidence
from .measurements import Measurements


class Judge(Interlock):
    _is_guard = True

    def __init__(
        self,
        job: Job,
        warn: bool | Collection[str],
        timeout_seconds: float,
        notice_departures: Callable[[], None],
        is_on_cuda: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(job)
        self.violations: dict[tuple[str, str], Violation] = {}
        self._timeout_seconds, self._notice_departures = timeout_seconds, notice_departures
        self._tolerated = _rules(warn)
        self._ranks: Ranks | None = None
        self._has_diverged = False
        self._evidence = Evidence(self, is_on_cuda)
        self.is_switched = False  # `SHARDLOCK_GUARD` has made it, so its user passed no arguments.

    def open_journal(self, path: StrPath, rank: int, ranks: int) -> None:
        super().open_journal(path, rank, ranks)
        self.machine.note_observer()
        self.flush()
        if self._journal:
            self._evidence.measurements = Measurements(self._journal)

    def note_training_pass(self, inputs: Mapping[str, object]) -> None:
        if self._evidence.measurements:
            self._evidence.measurements.note_pass(inputs)

    def permit(self, transition: str) -> None:
        """For something that is about to happen, and is recorded once it has."""
        self._evidence.announce(transition)
        if violation := self._judge(transition):
            if violation.rule not in self._tolerated:
                self.machine.begin(transition)  # Refused, which the journal notes.
                self.flush()
            self.report(violation)

    def propose(self, transition: str) -> None:
        """For something that is about to happen."""
        self.permit(transition)
        self.observe(transition)

    def observe(self, transition: str) -> None:
        """For something that has happened."""
        violation = self._judge(transition)
        seconds = self._evidence.before_record(transition)
        self.machine.witness(transition)
        self.recent.append(transition)
        self._evidence.after_record(transition, seconds)
        if self.job.supplied_batches and self._is_actors_step(transition):
            self.machine.next_step()  # Where nothing generates, as in DPO, nothing else marks one.
        self.flush()
        if violation:
            self.report(violation)

    def begin_batch(self, generate: str) -> None:
        self.permit(generate)
        self.machine.next_step()
        self.observe(generate)
        self.note_generation()

    def agree(self, label: str) -> None:
        """For the start of collectives among all ranks."""
        if self._has_diverged and RanksDiverge.rule in self._tolerated:
            return
        self.machine.note_collective(label)
        self.flush()
        self._ranks = self._ranks or Ranks(self, None, self._timeout_seconds)
        try:
            # Histories may differ for good reason, as when only one rank reads the weights.
            self._ranks.agree(label, history=False)
        except RanksDiverge as divergence:
            self._has_diverged = True
            self.report(divergence)

    def report(self, violation: Violation) -> None:
        """Raises or warns. It writes nothing to the journal."""
        if self.is_switched:
            violation.advice = under_switch(violation.advice, violation.rule)
        key = (violation.rule, violation.transition)
        is_new = key not in self.violations
        self.violations.setdefault(key, violation)
        if violation.rule not in self._tolerated:
            if self._ranks:
                self._ranks.announce(violation)
            raise violation
        if is_new:
            warnings.warn(ViolationWarning(violation), stacklevel=2)

    def close(self) -> None:
        self._evidence.finish()
        if self._ranks:
            self._ranks.close()

    def _judge(self, transition: str) -> Violation | None:
        rule = self.broken_rule(transition)
        if rule == "gpu-over-budget":
            self._notice_departures()  # Other tensors may have been moved off by hand.
        return self.check(transition) if rule else None

    def _is_actors_step(self, transition: str) -> bool:
        return any(it.role == "actor" and transition == f"step {it.name}" for it in self.job.models)

    def _account(self) -> tuple[str | None, str]:
        during = self._evidence.running()
        self._notice_departures()
        self._evidence.finish()
        measured = exhaustion.measured(self._evidence.memory(), self._evidence.parts_bytes())
        sections = (self.holders(), measured, exhaustion.remedies(self, during))
        return during, "\n".join(filter(None, sections))

    def _budget_details(self, transition: str) -> str:
        working = exhaustion.working(self.job, transition)
        sections = (self.holders(), working, exhaustion.remedies(self, transition))
        return "\n".join(filter(None, sections))


def _rules(warn: bool | Collection[str]) -> set[str]:
    if isinstance(warn, bool):
        return set(BY_RULE) if warn else set()
    rules = {warn} if isinstance(warn, str) else set(warn)
    if unknown := rules - BY_RULE.keys():
        raise InputError(f"`{min(unknown)}` is not a rule; `shardlock explain` lists them")
    return rules
