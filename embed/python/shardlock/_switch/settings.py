"""The switch's environment variables."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .._interlock import BY_RULE
from .._job import size
from ..errors import InputError
from . import attendance, journals

if TYPE_CHECKING:
    from .._guard.guard import Guard

AnyGuard = TypeVar("AnyGuard", bound="Guard")

SWITCH = "SHARDLOCK_GUARD"
JOURNAL = "SHARDLOCK_JOURNAL"
GPU_MEMORY = "SHARDLOCK_GPU_MEMORY"
WARN = "SHARDLOCK_WARN"
TIMEOUT = "SHARDLOCK_TIMEOUT"


@dataclass(frozen=True)
class Settings:
    warn: bool | frozenset[str] = False
    journal_folder: Path | None = None
    gpu_memory: int | None = None
    timeout_seconds: float = 600

    def install(self, kind: type[AnyGuard], journal: Path | None = None) -> AnyGuard:
        """Makes this process's guard and installs it. Call it once the process group exists.

        Args:
            journal: A file in a folder that this run has claimed. The default is to claim one.
        """
        if journal is None and self.journal_folder is not None:
            journal = journals.claim(self.journal_folder)
        guard = kind(
            self.gpu_memory,
            warn=self.warn,
            journal=journal,
            timeout=self.timeout_seconds,
            announce=True,
        )
        guard._judge.is_switched = True
        guard.install()
        attendance.attend()
        return guard

    def variables(self) -> dict[str, str]:
        """The same settings, for a worker that inherits neither the environment nor the folder."""
        return {
            SWITCH: "warn" if self.warn is True else "1",
            WARN: "" if isinstance(self.warn, bool) else ",".join(sorted(self.warn)),
            JOURNAL: str(self.journal_folder or ""),
            GPU_MEMORY: "" if self.gpu_memory is None else f"{self.gpu_memory}B",
            TIMEOUT: str(self.timeout_seconds),
        }


def is_on() -> bool:
    """A bad value counts as on, so that `read` gets to refuse it."""
    return os.environ.get(SWITCH, "") not in ("", "0")


def read() -> Settings | None:
    """`None` while the switch is off. An empty variable is one that is not set."""
    if not is_on():
        return None
    mode = os.environ[SWITCH]
    if mode not in ("1", "warn"):
        raise InputError(
            f"{SWITCH} must be 1 (stop at a violation), warn (only warn) or 0 (off), not {mode!r}"
        )
    rules = _rules(os.environ.get(WARN, ""))
    folder, gpu_memory, timeout = map(os.environ.get, (JOURNAL, GPU_MEMORY, TIMEOUT))
    return Settings(
        warn=True if mode == "warn" else rules,
        journal_folder=Path(folder).expanduser().absolute() if folder else None,
        gpu_memory=size(GPU_MEMORY, gpu_memory) if gpu_memory else None,
        timeout_seconds=_seconds(timeout) if timeout else Settings.timeout_seconds,
    )


def _rules(text: str) -> frozenset[str]:
    rules = frozenset(text.replace(",", " ").split())
    if unknown := rules - BY_RULE.keys():
        raise InputError(f"{WARN}: `{min(unknown)}` is not a rule; `shardlock explain` lists them")
    return rules


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{TIMEOUT} must be a positive number of seconds, not {text!r}")
    return seconds
