"""TRL's trainers with a real colocated vLLM, under the switch and without it."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import comparison
import order
import pytest

import shardlock

HERE = Path(__file__).parent
USUAL = {"actor", "ref", "rollout"}
# What the guard must find in each case of trl_cases.py.
WATCHED = {
    "grpo": USUAL | {"reward1"},
    "grpo-lora": {"actor", "rollout"},
    "grpo-reused": USUAL,
    "grpo-fsdp2": USUAL,
    "rloo": USUAL,
    "rloo-fsdp2": USUAL,
    "online-dpo": USUAL,
    "server": USUAL,
}
SOUND = {
    1: ["grpo", "grpo-lora", "grpo-reused", "rloo", "online-dpo", "server"],
    2: ["grpo", "grpo-fsdp2", "rloo", "rloo-fsdp2", "server"],
}
FAULTY = {1: ["skipped-sync", "server-skipped-sync"], 2: ["skipped-sync"]}
# No recipe has another algorithm than GRPO, or a server's moves.
WITH_RECIPE = {1: ["grpo", "grpo-lora", "grpo-reused"], 2: ["grpo", "grpo-fsdp2"]}


@functools.cache
def outcomes(ranks):
    return comparison.compare(HERE / "trl_cases.py", ranks, *SOUND[ranks], *FAULTY[ranks])


@pytest.mark.parametrize(("ranks", "case"), comparison.pairs(SOUND))
def test_a_run_is_watched_and_unchanged(ranks, case):
    comparison.assert_unchanged(outcomes(ranks)[case], WATCHED[case])


@pytest.mark.parametrize(("ranks", "case"), comparison.pairs(WITH_RECIPE))
def test_the_recipe_has_the_order_of_the_run(ranks, case):
    run = outcomes(ranks)[case][0]
    order.assert_follows(run.journal, "trl", ranks, run.launch, is_on_gpu=False)


@pytest.mark.parametrize(("ranks", "case"), comparison.pairs(FAULTY))
def test_a_skipped_sync_is_stopped(ranks, case):
    comparison.assert_stopped(outcomes(ranks)[case], "stale-rollout")


def test_one_variable_guards_an_unedited_script(tmp_path):
    """It needs the wheel to be installed."""
    switch = comparison.environment(SHARDLOCK_GUARD="1", SHARDLOCK_JOURNAL=str(tmp_path / "run"))
    command = [sys.executable, HERE / "train.py", tmp_path]
    run = subprocess.run(
        command, env=os.environ | switch, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr
    assert comparison.watched(run.stderr) == USUAL, run.stderr
    assert "does not watch" not in run.stderr and "shardlock: warning" not in run.stderr
    assert shardlock.replay(tmp_path / "run").verdict == "ok"
