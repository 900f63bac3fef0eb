"""Runs a real trainer's cases with and without the guard, many in a process, on any ranks.

`compare` is for the test, and `run_cases` for the script that it starts on each rank.
"""

import atexit
import contextlib
import importlib
import io
import json
import os
import re
import shutil
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import order
import tiny

import shardlock

# A case puts its trainer's command line here, for `shardlock check`.
launch = []


def compare(script, ranks, *arguments):
    """Returns, for each case, what each rank recorded of it."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)  # The launches name the models in it.
    processes = tiny.run_ranks(ranks, script, folder, *arguments, env=environment())
    logs = "\n".join(f"{it.stdout}\nexit status {it.returncode}" for it in processes)
    assert not any(process.returncode for process in processes), logs
    files = (Path(folder, f"rank{rank}.json") for rank in range(ranks))
    by_rank = [json.loads(file.read_text()) for file in files]
    outcomes = {case: [SimpleNamespace(**cases[case]) for cases in by_rank] for case in by_rank[0]}
    for first, *_ in outcomes.values():
        first.replay = shardlock.replay(first.journals)
        first.journal = order.read_journal(first.journals)
    return outcomes


def pairs(cases_by_ranks):
    return [(ranks, case) for ranks, cases in cases_by_ranks.items() for case in cases]


def environment(**variables):
    """For a script that imports the stand-ins."""
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def assert_unchanged(outcomes, names):
    """The guard watched exactly `names`, raised no alarm, and changed no loss."""
    for outcome in outcomes:
        assert outcome.error is None, outcome.error
        assert outcome.losses == outcome.plain["losses"]
        assert len(set(outcome.losses)) > 1, "losses that never change would always be equal"
        assert "step actor" in outcome.transitions
        assert "does not watch" not in outcome.messages, outcome.messages
    assert watched(outcomes[0].messages) == set(names)
    assert outcomes[0].replay.verdict == "ok", str(outcomes[0].replay)


def assert_stopped(outcomes, rule):
    """A fault that the trainer itself runs through is stopped on every rank, and in the journals."""
    for outcome in outcomes:
        assert outcome.plain["losses"] and outcome.rule == rule, outcome.error
    assert rule in {finding.rule for finding in outcomes[0].replay.findings}


def watched(messages):
    return set(re.findall(r"watching `(\w+)`", messages))


def run_cases(folder, cases):
    """Each case trains, and returns its log. The switch is turned on once all have run without."""
    plain = {name: _attempt(case) for name, case in cases.items()}
    os.environ.update(SHARDLOCK_GUARD="1", SHARDLOCK_JOURNAL=f"{folder}/journals")
    os.environ.update(SHARDLOCK_TIMEOUT="120")
    importlib.import_module("shardlock.auto")
    outcomes = {name: _guarded(case) | {"plain": plain[name]} for name, case in cases.items()}
    Path(folder, f"rank{tiny.join()}.json").write_text(json.dumps(outcomes))


def _guarded(case):
    import torch.distributed as dist

    launch.clear()
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        outcome = _attempt(case)
        guard = shardlock.Guard.installed
        assert guard, f"no guard was installed; {outcome['error']}"
        dist.barrier()
        guard.remove()
    return outcome | {
        "launch": list(launch),
        "transitions": guard.transitions,
        "messages": messages.getvalue(),
        "journals": str(guard._journal.parent),
        "remedies": guard._judge.remedies,
    }


def _attempt(case):
    import transformers
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    for name in [name for name in os.environ if "FSDP" in name]:  # The last case's choice.
        del os.environ[name]
    transformers.set_seed(0)
    try:
        log = case()
    except Exception as error:  # noqa: BLE001
        return {"losses": [], "error": traceback.format_exc(), "rule": getattr(error, "rule", None)}
    # The loss of an on-policy step says little without the size of its gradient.
    keys = ("loss", "grad_norm")
    losses = [value for entry in log for key, value in entry.items() if key.startswith(keys)]
    return {"losses": losses, "error": None, "rule": None}
