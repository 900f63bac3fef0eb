"""A pytest plugin that writes each outcome as a line of JSON at once, so that a kill loses none.

It skips what needs a library that the bundle does not ask for.
"""
# mypy: allow-untyped-decorators

import json
import os
import re
from collections.abc import Generator

import pytest

LINES_KEPT = 100
OPTIONAL = "accelerate|datasets|numpy|peft|safetensors|tokenizers|transformers|trl|vllm"
# The second is PyTorch's message.
LACKS_OPTIONAL = re.compile(
    rf"ModuleNotFoundError: No module named '({OPTIONAL})'|RuntimeError: Numpy is not available"
)


def record(report: pytest.CollectReport | pytest.TestReport) -> None:
    lacking = LACKS_OPTIONAL.search(report.longreprtext) if report.failed else None
    if lacking:
        report.outcome = "skipped"
        report.longrepr = (report.nodeid, 0, f"needs {lacking[1] or 'numpy'}")
    if report.passed and report.when != "call":
        return
    line = {"test": report.nodeid, "status": report.outcome}
    if isinstance(report.longrepr, tuple):
        line["reason"] = report.longrepr[2]
    elif not report.passed:
        line["reason"] = "\n".join(report.longreprtext.splitlines()[-LINES_KEPT:])
    with open(os.environ["SHARDLOCK_BUNDLE_OUTCOMES"], "a") as file:
        print(json.dumps(line), file=file)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    record(report := (yield))
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    record(report := (yield))
    return report
