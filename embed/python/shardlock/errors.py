"""What shardlock raises: one class for each rule, under `Violation`."""

from typing import ClassVar

__all__ = [
    "BrokenTie",
    "CopyInFlight",
    "DoubleSleep",
    "Fault",
    "GenerationInFlight",
    "GpuOverBudget",
    "HostOverBudget",
    "IllegalTransition",
    "Indivisible",
    "InputError",
    "LedgerMismatch",
    "LeftGathered",
    "LostUpdate",
    "ModeConflict",
    "NotResident",
    "PausedTrainer",
    "PhaseOrder",
    "RanksDiverge",
    "RedundantMove",
    "SaveInFlight",
    "StaleBackup",
    "StaleKv",
    "StaleOptimizer",
    "StaleRollout",
    "StepOrder",
    "UndefinedWeights",
    "UnshardedReload",
    "UnwatchedWarning",
    "Violation",
    "ViolationWarning",
    "WrongAdapter",
    "WrongRole",
]


class InputError(ValueError):
    """Input that is bad, or that describes something which is not modelled."""


class Violation(RuntimeError):
    """A transition that would break a rule. `shardlock explain RULE` describes each."""

    rule: ClassVar[str]
    transition: str
    message: str
    advice: str
    holders: str

    def __init__(self, transition: str, message: str, advice: str = "", holders: str = "") -> None:
        # These are what pickle passes back, as when Ray forwards the error.
        super().__init__(transition, message, advice, holders)
        self.transition = transition
        self.message = message
        self.advice = advice
        self.holders = holders

    def __str__(self) -> str:
        lines = [f"{self.rule}: `{self.transition}`: {self.message}", self.holders]
        lines.append(self.advice and f"help: {self.advice}")
        return "\n".join(filter(None, lines))


class Fault(RuntimeError):
    """Something that the simulator made go wrong, such as "failed-allocation"."""

    kind: str
    rank: int

    def __init__(self, kind: str, rank: int) -> None:
        super().__init__(kind, rank)
        self.kind = kind
        self.rank = rank

    def __str__(self) -> str:
        return f"rank {self.rank}: {self.kind}"


class ViolationWarning(RuntimeWarning):
    """A violation under a guard that only warns. Its one argument is the `Violation`."""


class UnwatchedWarning(RuntimeWarning):
    """A model or an engine that is not watched, under a guard that is meant to find them all."""


class Indivisible(Violation):
    rule = "indivisible"


class ModeConflict(Violation):
    rule = "mode-conflict"


class UnshardedReload(Violation):
    rule = "unsharded-reload"


class WrongRole(Violation):
    rule = "wrong-role"


class WrongAdapter(Violation):
    rule = "wrong-adapter"


class CopyInFlight(Violation):
    rule = "copy-in-flight"


class SaveInFlight(Violation):
    rule = "save-in-flight"


class GenerationInFlight(Violation):
    rule = "generation-in-flight"


class RedundantMove(Violation):
    rule = "redundant-move"


class DoubleSleep(Violation):
    rule = "double-sleep"


class PausedTrainer(Violation):
    rule = "paused-trainer"


class LeftGathered(Violation):
    rule = "left-gathered"


class NotResident(Violation):
    rule = "not-resident"


class UndefinedWeights(Violation):
    rule = "undefined-weights"


class BrokenTie(Violation):
    rule = "broken-tie"


class LostUpdate(Violation):
    rule = "lost-update"


class StaleBackup(Violation):
    rule = "stale-backup"


class StaleRollout(Violation):
    rule = "stale-rollout"


class StaleKv(Violation):
    rule = "stale-kv"


class StaleOptimizer(Violation):
    rule = "stale-optimizer"


class StepOrder(Violation):
    rule = "step-order"


class PhaseOrder(Violation):
    rule = "phase-order"


class RanksDiverge(Violation):
    rule = "ranks-diverge"


class LedgerMismatch(Violation):
    rule = "ledger-mismatch"


class IllegalTransition(Violation):
    rule = "illegal-transition"


class GpuOverBudget(Violation):
    rule = "gpu-over-budget"


class HostOverBudget(Violation):
    rule = "host-over-budget"
