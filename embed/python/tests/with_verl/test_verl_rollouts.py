"""Faults in the order of verl's calls, and orders that only look like faults."""

from verl_setup import models, tiny  # isort: skip

import asyncio
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode
from verl_job import LORA, A, Adapter, AgentLoops, Job, Replica, compose, settings_for

import shardlock
from shardlock import errors
from shardlock._verl import hooks, launcher, remedies

with mock.patch.dict(os.environ):
    import shardlock.verl

ALWAYS_AWAKE = f"{A}.rollout.free_cache_engine=False"
ELSEWHERE = f"{A}.rollout.checkpoint_engine.backend=elsewhere"


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with mock.patch.dict(os.environ):
        tiny.join()
        yield
    torch.distributed.destroy_process_group()


def job(*settings, **options):
    return Job(models() / "tied", *settings, **options)


def switch(**changes):
    return mock.patch.object(launcher, "settings", replace(launcher.settings, **changes))


def test_a_skipped_sync_is_stopped_before_the_servers_generate(tmp_path):
    with switch(journal_folder=tmp_path), job(ALWAYS_AWAKE) as run:
        run.step()
        with pytest.raises(errors.StaleRollout):
            run.generate()
    assert "stale-rollout" in str(shardlock.replay(tmp_path))


def test_a_skipped_sync_leaves_the_servers_asleep():
    with job() as run:
        run.step()
        with pytest.raises(errors.NotResident, match="asleep"):
            run.generate()


@pytest.mark.parametrize(
    ("level", "fault"), [(1, errors.StaleRollout), (2, errors.UndefinedWeights)]
)
def test_a_wake_is_no_sync(level, fault):
    with job(sleep_level=level) as run:
        run.step()
        run.manager.wake_up_replicas()
        with pytest.raises(fault):
            run.generate()


def test_a_sync_that_sends_nothing_is_stopped_in_the_worker():
    with job() as run:
        run.step()
        with (
            mock.patch.object(Adapter, "update_weights", mock.AsyncMock()),
            pytest.raises(errors.UndefinedWeights),
        ):
            run.sync()


def test_a_sync_that_fails_does_not_count():
    with job(ALWAYS_AWAKE) as run:
        run.step()
        engine = run.worker.actor.engine
        with (
            mock.patch.object(engine, "get_per_tensor_param", return_value=([], None)),
            pytest.raises(AssertionError),
        ):
            run.sync()
        with pytest.raises(errors.StaleRollout):
            run.generate()


def test_an_adapter_does_not_bring_back_a_dropped_base():
    with job(*LORA, sleep_level=2) as run:
        run.step()  # The first sync sends the base too.
        with pytest.raises(errors.UndefinedWeights):
            run.sync()


def test_a_checkpoint_that_is_loaded_after_the_sync_outdates_the_servers(tmp_path):
    with job(ALWAYS_AWAKE) as run:
        run.step()
        run.worker.save_checkpoint(str(tmp_path))
        run.sync()
        run.worker.load_checkpoint(str(tmp_path))
        with pytest.raises(errors.StaleRollout):
            run.generate()


def test_a_second_sleep_is_stopped():
    with job() as run, pytest.raises(errors.DoubleSleep):
        run.manager.sleep_replicas()


def test_an_actor_that_is_built_again_is_watched_again():
    with job(ALWAYS_AWAKE) as run:
        run.step()
        run.sync()
        run.worker.actor.reset()
        with pytest.raises(errors.StaleRollout):
            run.generate()
        run.step()
        assert run.guard.transitions[-1] == "step actor"


def test_several_updates_may_follow_one_generation():
    with job() as run:
        run.step()
        run.train()
        run.step()
        assert run.guard.transitions.count("generate rollout") == 2


def test_an_asynchronous_caller_can_still_await_the_agent_loops():
    async def generate():
        return await AgentLoops().generate_sequences([3])

    with job() as run:
        run.sync()
        assert len(asyncio.run(generate())) == 1
        assert run.guard.transitions[-1] == "generate rollout"


def test_a_guard_that_only_warns_lets_the_run_go_on():
    with switch(warn=True), job(ALWAYS_AWAKE) as run:
        run.step()
        with pytest.warns(shardlock.ViolationWarning, match="stale-rollout"):
            run.generate()
        run.train()


@pytest.mark.parametrize("settings", [[], [ALWAYS_AWAKE], LORA])
def test_under_a_driver_that_tells_nothing_the_worker_notices_by_itself(settings):
    with mock.patch("shardlock._verl.driver.tell"), job(*settings) as run:
        run.step()
        run.step()
        with pytest.raises(errors.StaleRollout):
            run.train()


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ([], 1),  # As in the trainer that is one step off policy.
        (["trainer.v1.trainer_mode=separate_async"], 4),
        (["+async_training.trigger_parameter_sync_step=2"], 2),
    ],
)
def test_standalone_servers_may_lag_as_far_as_the_config_says(settings, updates):
    with job(ELSEWHERE, *settings, colocated=False) as run:
        run.generate()
        for _ in range(2):
            run.sync()
            for _ in range(updates):
                run.train()
        with pytest.raises(errors.StaleRollout, match="standalone"):
            run.train()


def test_standalone_servers_get_no_adapter_unless_it_is_merged(capsys):
    def two_steps(*settings):
        with job(ELSEWHERE, *LORA, *settings, colocated=False) as run:
            run.generate()
            for _ in range(2):
                run.sync()
                run.train()

    two_steps(f"{A}.model.lora.merge=True")
    assert "lora.merge" not in capsys.readouterr().err
    with pytest.raises((errors.StaleRollout, errors.UndefinedWeights), match="standalone"):
        two_steps()
    assert "lora.merge=True" in capsys.readouterr().err


def test_an_asynchronous_run_with_no_standalone_servers_gets_a_warning():
    with job() as run:
        transfer = omega_conf_to_dataclass(run.config[A].rollout.checkpoint_engine)
        transfer.backend = "elsewhere"
        with pytest.warns(errors.UnwatchedWarning, match="how far the colocated servers lag"):
            type(run.manager)(transfer, run.manager.actor_wg, [])


@pytest.mark.parametrize("sleeping", [[], [ALWAYS_AWAKE]])
def test_colocated_servers_may_sit_out_steps_beside_standalone_ones(sleeping):
    settings = ["trainer.v1.trainer_mode=separate_async", *sleeping]
    with job(*settings, "trainer.v1.separate_async.parameter_sync_step=2") as run:
        run.add_standalone_servers()
        for is_lent in (True, False, True):
            run.sync_standalone()
            if is_lent:
                run.sync()
            run.generate()
            if is_lent:
                run.manager.sleep_replicas()
            run.train()
            run.train()
        assert run.guard.transitions.count("generate rollout") == 2
        assert run.guard.transitions.count("generate standalone") == 6


@pytest.mark.parametrize("settings", [[], LORA])
def test_fsdp1_gets_a_warning_and_its_skipped_sync_is_still_stopped(settings, recwarn):
    """FSDP1 does not run on a CPU, so an unwrapped model stands in for what it would build."""
    from verl.workers.engine.fsdp import transformer_impl

    def leave_whole(module, **_):
        return module

    wrapper = type("FSDP", (), {"__new__": lambda _, module, **__: module})
    with (
        mock.patch.object(transformer_impl, "FSDP", wrapper),
        mock.patch.object(transformer_impl, "load_fsdp_model_to_gpu", leave_whole),
        mock.patch.object(transformer_impl, "offload_fsdp_model_to_cpu", leave_whole),
        job(f"{A}.actor.strategy=fsdp", ALWAYS_AWAKE, *settings) as run,
    ):
        run.step()
        run.step()
        with pytest.raises(errors.StaleRollout):
            run.generate()
    ours = [str(it.message) for it in recwarn if it.category is errors.UnwatchedWarning]
    assert len(ours) == (1 if settings else 2)
    assert all("this is `strategy=fsdp`" in message for message in ours)


def test_another_release_gets_a_warning_and_no_false_alarm():
    with mock.patch.object(hooks, "_blind_spots", set()), job() as run:
        run.step()
        with pytest.warns(errors.UnwatchedWarning, match="BaseRollout.renamed.*verl 0.9.1"):
            hooks.install(hooks.Hook("verl.workers.rollout.base:BaseRollout.renamed"))
        run.generate()
        run.train()
        assert run.guard.transitions.count("generate rollout") == 1
        assert run.guard.transitions.count("step actor") == 4


def frozen_server(role, *settings):
    config = compose("reward.reward_model.rollout.name=vllm", *settings)
    replica = Replica(0, config.reward.reward_model.rollout, None, **{f"is_{role}_model": True})
    return replica.launch(RolloutMode.COLOCATED)


def test_reward_and_teacher_servers_have_journals_beside_the_workers(tmp_path):
    claimed = mock.patch.dict(os.environ, {launcher._CLAIMED: "1"})
    with claimed, switch(journal_folder=tmp_path), job(critic=True) as run:
        servers = [frozen_server(role) for role in ("reward", "teacher", "teacher")]
        asyncio.run(servers[0].sleep())
        run.step()
        asyncio.run(servers[0].wake_up())
    names = {path.stem for path in tmp_path.glob("*.journal")}
    assert names == {"actor", "reward", "teacher", "teacher-2"}
    assert shardlock.replay(tmp_path).verdict == "ok"


def test_a_reward_server_that_is_asleep_or_has_dummy_weights_is_stopped():
    server = frozen_server("reward", "reward.reward_model.rollout.load_format=dummy")
    asyncio.run(server.sleep())
    with pytest.raises(errors.NotResident, match="reward"):
        AgentLoops(reward_loop_worker_handles=[]).generate_sequences([])
    with pytest.raises(errors.UndefinedWeights, match="reward"):
        asyncio.run(server.wake_up())


def test_running_out_of_memory_names_verls_keys_as_they_stand():
    def run_out(**_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    settings = [ALWAYS_AWAKE, f"{A}.actor.ppo_micro_batch_size_per_gpu=2"]
    with job(*settings, "critic.fsdp.optimizer_offload=True", critic=True) as run:
        run.step()
        run.worker.set_loss_fn(run_out)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            run.step()
    (note,) = caught.value.__notes__
    assert f"lower `{A}.actor.ppo_micro_batch_size_per_gpu` (now 2)" in note
    assert f"set `{A}.rollout.free_cache_engine=True`" in note
    assert "set `critic.fsdp.param_offload=True`" in note
    assert "critic.fsdp.optimizer_offload" not in note
    assert "enable_gradient_checkpointing" not in note


def test_every_remedy_is_a_key_of_verl():
    ppo = compose(*settings_for(models() / "tied"))
    configs = {
        "ppo": ppo,
        "sft": compose(name="sft_trainer_engine"),
    }
    advice = " ".join(remedies.for_rollout(omega_conf_to_dataclass(ppo[A].rollout)).values())
    keys = [("ppo", key) for key in re.findall(r"`([\w.]+)", advice)]
    keys.append(("ppo", f"{A}.rollout.free_cache_engine"))
    for (dialect, _), fields in remedies.KEYS.items():
        if dialect in configs:
            keys += [(dialect, key) for named in fields.values() for key in named.split()]
    assert len(keys) > 30
    for dialect, key in keys:
        section, _, field = key.lstrip("+").rpartition(".")
        found = OmegaConf.select(configs[dialect], section)
        if key.startswith("+"):
            assert field not in found
            assert hasattr(omega_conf_to_dataclass(found), field), key
        else:
            assert field in found.keys(), key  # noqa: SIM118, since `in` leaves out missing values.


def test_each_key_sets_the_field_that_it_is_offered_for():
    for role in ("actor", "ref"):
        fields = remedies.KEYS["ppo", role]
        numbers = {field: key for field, key in fields.items() if field.endswith("per_gpu")}
        with job(*(f"{key}={11 + i}" for i, key in enumerate(numbers.values()))) as run:
            config = getattr(run.worker, role).engine.engine_config
        assert [getattr(config, field) for field in numbers] == [
            11 + i for i in range(len(numbers))
        ]
