"""The command's verdicts, as values."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._interlock import StrPath

Argument = StrPath | float


@dataclass(frozen=True)
class Finding:
    """A broken rule. Step 0 is the initialisation."""

    rule: str
    message: str
    transition: str | None
    step: int | None


@dataclass(frozen=True)
class Report:
    """A command's answer. It prints as the command does, and `data` is all of its JSON."""

    verdict: str
    findings: tuple[Finding, ...]
    data: dict[str, Any] = field(repr=False)
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def check(input: StrPath, *arguments: Argument) -> Report:
    """`shardlock check`, on a job file or a launch, with the command's own arguments."""
    return _report("check", input, arguments)


def plan(input: StrPath, *arguments: Argument) -> Report:
    """`shardlock plan`. The schedule is in `data["schedule"]`."""
    return _report("plan", input, arguments)


def replay(journal: StrPath, *arguments: Argument) -> Report:
    """`shardlock replay`, on one rank's journal or a folder of them."""
    return _report("replay", journal, arguments)


def explore(job: StrPath, *arguments: Argument) -> Report:
    """`shardlock explore`. The orders that fail are in `data["counterexamples"]`."""
    return _report("explore", job, arguments)


def _report(command: str, input: StrPath, arguments: tuple[Argument, ...]) -> Report:
    words = (os.fspath(w) if isinstance(w, os.PathLike) else str(w) for w in (input, *arguments))
    text, encoded = _native.answer(["shardlock", command, *words])
    data = json.loads(encoded)
    findings = tuple(
        Finding(found["rule"], found["message"], found.get("transition"), found.get("step"))
        for found in data.get("findings", ())
    )
    return Report(data["verdict"], findings, data, text)
