"""One rank of a verl job with no Ray: verl's own workers, engines and checkpoint manager.

The servers are stand-ins that hold nothing, and the driver's calls run in this process.
"""

import asyncio
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import hydra
import torch
import verl
from verl.checkpoint_engine.base import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    ColocatedCheckpointEngine,
)
from verl.experimental.agent_loop import AgentLoopManager
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.ray_utils import auto_await
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

import shardlock

A = "actor_rollout_ref"
LORA = [f"{A}.model.lora_rank=2", f"{A}.model.target_modules=[q_proj]"]


def settings_for(model):
    """What makes verl fit a CPU and a tiny model."""
    settings = [
        f"{A}.actor.strategy=fsdp2",
        f"{A}.actor.ppo_micro_batch_size_per_gpu=1",
        f"{A}.actor.optim.lr=0.01",
        f"{A}.ref.log_prob_micro_batch_size_per_gpu=2",
        f"{A}.rollout.log_prob_micro_batch_size_per_gpu=2",
        f"{A}.rollout.name=vllm",
        f"{A}.rollout.tensor_model_parallel_size=1",
        "critic.strategy=fsdp2",
        "critic.ppo_micro_batch_size_per_gpu=1",
        "critic.optim.lr=0.01",
    ]
    for section in (f"{A}.model", "critic.model"):
        settings += [f"{section}.path={model}", f"{section}.use_remove_padding=False"]
        settings.append(f"+{section}.override_config.attn_implementation=sdpa")
    return settings


def compose(*settings, name="ppo_trainer"):
    folder = Path(verl.__file__).parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose(name, list(settings))


class Adapter(base.BaseRollout):
    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, **_):
        assert list(weights)


@CheckpointEngineRegistry.register("elsewhere")
class Sender(ColocatedCheckpointEngine):
    async def send_weights(self, weights, global_steps=None):
        assert list(weights)


class Handle:
    """What Ray would give for an actor. `ray.get` is made to hand back what it is given."""

    def __init__(self, actor):
        self.__ray_call__ = SimpleNamespace(remote=lambda call, *args: call(actor, *args))
        if hasattr(actor, "execute_func_rank_zero"):
            self.execute_func_rank_zero = SimpleNamespace(remote=actor.execute_func_rank_zero)


class Replica(RolloutReplica):
    sleep_level = 2

    async def launch_servers(self):
        self.servers = [Handle(SimpleNamespace(_resolve_sleep_level=lambda: self.sleep_level))]

    async def sleep(self):
        pass

    async def wake_up(self):
        pass

    def launch(self, mode, workers=()):
        self.rollout_mode, self.workers = mode, list(workers)
        asyncio.run(self.launch_servers())
        return self


class AgentLoops(AgentLoopManager):
    def __init__(self, reward_loop_worker_handles=None):
        self.reward_loop_worker_handles = reward_loop_worker_handles

    @auto_await
    async def generate_sequences(self, prompts):
        return [torch.randint(200, (length,)) for length in prompts]


class Job:
    """Use it in a `with`, which takes away its guard at the end."""

    def __init__(self, model, *settings, critic=False, colocated=True, sleep_level=None):
        self.config = compose(*settings_for(model), *settings)
        self._has_critic, self._is_colocated = critic, colocated
        self._has_lora = self.config[A].model.lora_rank > 0
        is_adapter_sent = self._has_lora and not self.config[A].model.lora.merge
        self._sleep_level = sleep_level or (1 if is_adapter_sent else 2)
        self._patches = [
            mock.patch("ray.get", lambda results: results),
            mock.patch.dict(base._ROLLOUT_REGISTRY, {("vllm", "async"): f"{__name__}.Adapter"}),
            mock.patch.dict(os.environ),
        ]
        self.losses = []

    def __enter__(self):
        for patch in self._patches:
            patch.start()
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if shardlock.Guard.installed:
            shardlock.Guard.installed.remove()
        for patch in reversed(self._patches):
            patch.stop()
        if replica := getattr(self, "replica", None):
            replica.workers = []  # A traceback may keep it alive.
        vars(self).update(worker=None, critic=None, manager=None, replica=None)
        gc.collect()

    def _start(self):
        torch.manual_seed(torch.distributed.get_rank())
        role = "actor" + "_rollout" * self._is_colocated + "_ref" * (not self._has_lora)
        self.worker = ActorRolloutRefWorker(self.config[A], role.replace("actor_ref", "actor"))
        self._has_ref = "ref" in self.worker.role
        self.critic = self._start_critic() if self._has_critic else None
        self.worker.init_model()
        self.worker.set_loss_fn(_loss)
        self.guard = shardlock.Guard.installed

        rollout = self.config[A].rollout
        group = SimpleNamespace(workers=[Handle(self.worker)], update_weights=self._send)
        self.replica = Replica(0, rollout, self.config[A].model)
        self.replica.sleep_level = self._sleep_level
        mode = RolloutMode.HYBRID if self._is_colocated else RolloutMode.STANDALONE
        self.replica.launch(mode, group.workers if self._is_colocated else [])
        transfer = omega_conf_to_dataclass(rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(transfer, group, [self.replica])
        self.manager.sleep_replicas()

    def _start_critic(self):
        config = omega_conf_to_dataclass(self.config.critic)
        config.engine.infer_max_token_len_per_gpu = config.engine.max_token_len_per_gpu = 16
        critic = TrainingWorker(
            TrainingWorkerConfig(
                model_type="value_model",
                model_config=config.model,
                engine_config=config.engine,
                optimizer_config=config.optim,
                checkpoint_config=config.checkpoint,
            )
        )
        critic.reset()
        critic.set_loss_fn(_loss)
        return critic

    def _send(self, **options):
        # The manager calls this from inside its own event loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self.worker.update_weights(**options)).result()

    def sync(self):
        if self._is_colocated:
            self.manager.update_weights()
        else:
            self.sync_standalone()

    def add_standalone_servers(self):
        rollout = self.config[A].rollout
        replica = Replica(1, rollout, self.config[A].model).launch(RolloutMode.STANDALONE)
        transfer = omega_conf_to_dataclass(rollout.checkpoint_engine)
        transfer.backend = "elsewhere"
        self.worker.checkpoint_engine = Sender(bucket_size=1)
        CheckpointEngineManager(transfer, self.manager.actor_wg, [replica])

    def sync_standalone(self):
        self._send(mode="elsewhere")

    def generate(self):
        self.sequences = AgentLoops().generate_sequences([5, 7, 6, 4])

    def train(self):
        self.worker.compute_log_prob(self._batch(compute_loss=False))
        if self._has_ref:
            self.worker.compute_ref_log_prob(self._batch(compute_loss=False))
        elif self._has_lora:
            self.worker.compute_log_prob(self._batch(compute_loss=False, no_lora_adapter=True))
        updates = [self.worker.update_actor]
        if self.critic:
            self.critic.infer_batch(self._batch(compute_loss=False))
            updates.insert(0, self.critic.train_mini_batch)
        for update in updates:
            output = update(self._batch(num_mini_batch=2))
            self.losses += tensordict_utils.get(output, "metrics")["loss"]

    def step(self):
        """In the order of verl's synchronous trainer."""
        self.sync()
        self.generate()
        self.manager.sleep_replicas()
        self.train()

    def _batch(self, **options):
        rows = {
            "input_ids": self.sequences,
            "position_ids": [torch.arange(len(ids)) for ids in self.sequences],
            "loss_mask": [torch.ones(len(ids)) for ids in self.sequences],
        }
        nested = {
            name: torch.nested.as_nested_tensor(row, layout=torch.jagged)
            for name, row in rows.items()
        }
        return tensordict_utils.get_tensordict(
            nested, {"temperature": 1.0, "pad_token_id": 256, **options}
        )


def _loss(model_output, data, dp_group):
    return next(iter(model_output.values())).values().float().square().mean(), {}


gc.freeze()  # Each job's collection then skips what has been imported.
