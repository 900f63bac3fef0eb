"""The command's verdicts, as values."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._interlock import StrPath

Argument = StrPath | float


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A broken rule. Step 0 is the initialisation."""

    rule: str
    message: str
    transition: str
    step: int


@dataclass(frozen=True, kw_only=True)
class Report:
    """A command's answer. It prints as the command does, and `data` is all of its JSON."""

    verdict: str
    findings: tuple[Finding, ...]
    data: dict[str, Any] = field(repr=False)
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def check(input: StrPath, /, *arguments: Argument) -> Report:
    """`shardlock check`, on a job file or a launch, with the command's own arguments."""
    return _report(_native.check, input, arguments)


def plan(input: StrPath, /, *arguments: Argument) -> Report:
    """`shardlock plan`. The schedule is in `data["schedule"]`."""
    return _report(_native.plan, input, arguments)


def replay(journal: StrPath, /, *arguments: Argument) -> Report:
    """`shardlock replay`, on one rank's journal or a folder of them."""
    return _report(_native.replay, journal, arguments)


def explore(job: StrPath, /, *arguments: Argument) -> Report:
    """`shardlock explore`. The orders that fail are in `data["counterexamples"]`."""
    return _report(_native.explore, job, arguments)


def _report(
    ask: Callable[[str, list[str]], _native.Report], input: StrPath, arguments: tuple[Argument, ...]
) -> Report:
    first, *flags = (
        os.fspath(word) if isinstance(word, os.PathLike) else str(word)
        for word in (input, *arguments)
    )
    reply = ask(first, flags)
    findings = tuple(
        Finding(rule=it.rule, message=it.message, transition=it.transition, step=it.step)
        for it in reply.findings
    )
    return Report(
        verdict=reply.verdict, findings=findings, data=json.loads(reply.json), _text=reply.text
    )
