"""What works with no PyTorch. It also runs on its own, against an installed wheel."""

import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

import shardlock
from shardlock import InputError, Simulator, errors

JOB = Path(__file__).parent / "jobs/grpo.toml"
START = ["start rollout", "sleep rollout", "load actor", "shard actor", "build-optimizer actor"]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_importing_it_does_not_import_torch():
    assert python("-c", "import shardlock, sys; sys.exit('torch' in sys.modules)").returncode == 0


def test_the_command_has_its_exit_statuses():
    assert "unsharded-reload" in python("-m", "shardlock", "explain").stdout
    for status, arguments in enumerate([[], ["--gpu-memory", "20GiB"], ["--gpu-memory", "20"]]):
        assert python("-m", "shardlock", "check", JOB, *arguments).returncode == status


def test_check_and_plan_answer_as_the_command_does():
    planned = shardlock.plan(JOB)
    assert planned.verdict == "ok" and "sleep rollout level=2" in planned.data["schedule"]["step"]
    failed = shardlock.check(
        JOB, "schedule.init=['load actor', 'onload actor']", "schedule.step=[]"
    )
    assert (failed.verdict, failed.findings[0].rule) == ("fails", "unsharded-reload")
    assert "unsharded-reload" in str(failed)
    with pytest.raises(InputError, match="gpus"):
        shardlock.check(JOB, "cluster.gpuz=4")


def test_a_report_has_what_the_command_prints():
    arguments = ["--gpu-memory", "20GiB"]
    report = shardlock.check(JOB, *arguments)
    assert str(report) == python("-m", "shardlock", "check", JOB, *arguments).stdout
    printed = json.loads(python("-m", "shardlock", "check", JOB, *arguments, "--json").stdout)
    assert report.data == printed and report.findings
    assert [it.message for it in report.findings] == [it["message"] for it in printed["findings"]]


def test_arguments_that_give_no_verdict_are_refused():
    launch = [
        "trl",
        "grpo",
        "--model_name_or_path",
        "Qwen/Qwen2.5-7B",
        "--gpu",
        "h100",
        "--gpus",
        8,
    ]
    with pytest.raises(InputError, match="no verdict"):
        shardlock.check(*launch, "--emit-job")


def test_arguments_may_be_paths_and_numbers(tmp_path):
    report = shardlock.check(JOB, "--gpus", 8, "--html", page := tmp_path / "report.html")
    assert report.data == shardlock.check(JOB, "--gpus", "8").data and page.exists()


def test_every_rule_has_an_exception_that_survives_pickling():
    rules = json.loads(python("-m", "shardlock", "explain", "--json").stdout)["rules"]
    kinds = errors.Violation.__subclasses__()
    assert [kind.rule for kind in kinds] == [rule["rule"] for rule in rules]
    assert {kind.__name__ for kind in kinds} < set(errors.__all__)
    error = pickle.loads(pickle.dumps(errors.StaleKv("generate e", "why", "how")))
    assert type(error) is errors.StaleKv and str(error) == "stale-kv: `generate e`: why\nhelp: how"


def loop(job, dice, syncs_for_validation):
    def rollout(verb, sync):
        job.run("onload actor", "wake rollout.weights", *["sync actor rollout"] * sync)
        job.run("offload actor", "offload actor.optimizer", "wake rollout.kv")
        job.run(f"{verb} rollout", "sleep rollout")

    job.run(*START)
    for _ in range(4):
        rollout("generate", sync=True)
        job.run("onload actor", "onload actor.optimizer", "backward actor", "step actor")
        if dice.random() < 0.2:
            rollout("validate", sync=syncs_for_validation)


def test_a_loop_is_property_tested():
    def fails(seed, syncs_for_validation):
        try:
            loop(Simulator(JOB), random.Random(seed), syncs_for_validation)
        except errors.StaleRollout:
            return True
        return False

    assert not any(fails(seed, syncs_for_validation=True) for seed in range(20))
    assert 0 < sum(fails(seed, syncs_for_validation=False) for seed in range(20)) < 20


def test_faults_and_diverging_ranks_are_simulated():
    job = Simulator(JOB, "cluster.gpus=8", "models.rollout.memory_fraction=0.5")
    job.run(*START, "wake rollout", "generate rollout", "sleep rollout", "backward actor")
    assert job.ranks == 8 and job.holdings()["actor.grads"] == job.holdings()["actor.weights"]
    with pytest.raises(errors.RanksDiverge):
        job.run_each(lambda rank: ["backward actor"] * (rank == 3) + ["step actor"])
    job.inject("partial-copy", rank=5)
    with pytest.raises(errors.Fault, match="rank 5: partial-copy"):
        job.run("step actor")
    with pytest.raises(errors.UndefinedWeights):
        job.run("forward actor")
    job.restart()
    job.run(*START)

    with pytest.raises(errors.Fault, match="dead-rank"):
        Simulator(JOB, faults={"dead-rank": 1}).run(*START)
    for bad in [{"dead-rnk": 0.1}, {"dead-rank": 2}]:
        with pytest.raises(InputError, match="dead-rank"):
            Simulator(JOB, faults=bad)
    with pytest.raises(InputError, match="expected a model"):
        job.run("step actr")


def test_orders_are_explored_and_a_simulated_run_replays(tmp_path):
    found = shardlock.explore(JOB, "--orders", "50").data["counterexamples"]
    assert "not-resident" in {breach["rule"] for breach in found}
    job = Simulator(JOB)
    loop(job, random.Random(0), syncs_for_validation=True)
    (tmp_path / "job.journal").write_bytes(job.journal(rank=3))
    assert shardlock.replay(tmp_path / "job.journal").verdict == "ok"
