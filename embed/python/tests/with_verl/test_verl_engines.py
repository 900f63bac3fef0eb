"""verl's FSDP2 engines in PPO's order, with and without the guard."""

from verl_setup import models, tiny  # isort: skip

import json
import subprocess
import sys
from pathlib import Path

import pytest
from verl_ranks import CASES

import shardlock

HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=[1, 2], ids=["one-rank", "two-ranks"])
def ranks(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("verl")
    results = []
    for rank, run in enumerate(
        tiny.run_ranks(request.param, HERE / "verl_ranks.py", models(), out)
    ):
        assert run.returncode == 0, run.stdout
        results.append(json.loads((out / f"rank{rank}.json").read_text()) | {"log": run.stdout})
    return results


@pytest.mark.parametrize("case", CASES)
def test_the_guard_changes_no_loss_and_its_journals_replay(ranks, case):
    for rank in ranks:
        plain, guarded = rank["plain"][case], rank["guarded"][case]
        assert plain["transitions"] is None
        assert guarded["losses"] == plain["losses"]
        assert len(set(map(str, plain["losses"]))) > 1
        seen = guarded["transitions"]
        assert seen.count("generate rollout") == seen.count("step actor") // 2 >= 2
        assert not [it for it in seen if it.startswith("discard") and it.endswith(".grads")]
    folder = Path(ranks[0]["guarded"][case]["journals"])
    assert len(list(folder.glob("*.journal"))) == len(ranks)
    report = shardlock.replay(folder)
    assert report.verdict == "ok", report


def test_it_says_what_it_watches_and_misses_nothing(ranks):
    for rank in ranks:
        for name in ("actor", "ref", "critic", "rollout"):
            assert f"watching `{name}`" in rank["log"]
        assert "does not watch" not in rank["log"]
        assert {"forward ref", "step critic"} <= set(rank["guarded"]["critic"]["transitions"])
        assert "sync actor rollout only=adapter" in rank["guarded"]["lora"]["transitions"]


def test_the_entry_point_obeys_the_switch_and_a_bad_value_is_not_swallowed():
    printed = subprocess.check_output([sys.executable, HERE / "entry_point.py"], text=True)
    off, on, bad = printed.splitlines()[-3:]
    assert (off, on) == ("untouched", "hooked")
    assert bad.startswith("SHARDLOCK_GUARD must be")
