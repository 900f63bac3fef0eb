"""ms-swift's trainers with a real colocated vLLM, under the switch and without it."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import comparison
import order
import pytest
import swift_commands

import shardlock

HERE = Path(__file__).parent
USUAL = {"actor", "ref", "rollout"}
# What the guard must find in each case of swift_cases.py.
WATCHED = {
    "grpo": USUAL | {"reward1"},
    "grpo-lora": {"actor", "rollout"},
    "grpo-adapter": {"actor", "rollout"},
    "grpo-fsdp2": USUAL,
    "gkd": {"actor", "teacher", "rollout"},
    "gkd-fsdp2": {"actor", "teacher", "rollout"},
    "ppo": {"actor", "ref", "critic", "reward"},
    "server": USUAL,
}
SOUND = {
    1: ["grpo", "grpo-lora", "grpo-adapter", "gkd", "ppo", "server"],
    2: ["grpo", "grpo-fsdp2", "gkd-fsdp2", "ppo"],
}
FAULTY = {1: ["skipped-sync", "skipped-adapter", "server-skipped-sync"], 2: ["skipped-sync"]}
# No recipe has PPO or a server's moves, and GKD's generates in every step.
WITH_RECIPE = {1: ["grpo", "grpo-lora", "grpo-adapter", "gkd"], 2: ["grpo", "grpo-fsdp2"]}


@functools.cache
def outcomes(ranks):
    return comparison.compare(HERE / "swift_cases.py", ranks, *SOUND[ranks], *FAULTY[ranks])


@pytest.mark.parametrize(("ranks", "case"), comparison.pairs(SOUND))
def test_a_run_is_watched_and_unchanged(ranks, case):
    comparison.assert_unchanged(outcomes(ranks)[case], WATCHED[case])


@pytest.mark.parametrize(("ranks", "case"), comparison.pairs(WITH_RECIPE))
def test_the_recipe_has_the_order_of_the_run(ranks, case):
    run = outcomes(ranks)[case][0]
    order.assert_follows(run.journal, "ms-swift", ranks, run.launch, is_on_gpu=False)


@pytest.mark.parametrize(("ranks", "case"), comparison.pairs(FAULTY))
def test_a_skipped_sync_is_stopped(ranks, case):
    comparison.assert_stopped(outcomes(ranks)[case], "stale-rollout")


def test_remedies_follow_the_run_and_name_only_real_options():
    from swift.arguments import RLHFArguments

    remedies = {case: ranks[0].remedies for case, ranks in outcomes(1).items()}
    assert "`--sleep_level 1` (now 0)" in remedies["gkd"]["rollout.kv"]
    assert "--sleep_level" not in remedies["grpo"]["rollout.kv"]
    assert "`--offload_model true` (now false)" in remedies["grpo-lora"]["wake rollout.kv"]
    assert "`--per_device_train_batch_size` (now 4)" in remedies["ppo"]["backward critic"]
    named = set(re.findall(r"`--(\w+)", str(remedies)))
    assert len(named) >= 12
    assert named <= {field.name for field in dataclasses.fields(RLHFArguments)}


def test_one_variable_guards_the_swift_command(tmp_path):
    """It needs the wheel to be installed."""
    arguments = swift_commands.prepare(tmp_path, tmp_path / "out")["ppo"].split()
    command = [Path(sys.executable).with_name("swift"), "rlhf", *arguments, "--use_cpu", "true"]
    switch = {"SHARDLOCK_GUARD": "1", "SHARDLOCK_JOURNAL": str(tmp_path / "run")}
    run = subprocess.run(
        command, env=os.environ | switch, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr
    assert comparison.watched(run.stderr) == WATCHED["ppo"], run.stderr
    assert "does not watch" not in run.stderr and "shardlock: warning" not in run.stderr
    assert shardlock.replay(tmp_path / "run").verdict == "ok"
