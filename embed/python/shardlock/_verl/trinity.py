"""Hooks in Trinity-RFT. Its explorer generates elsewhere, from weights that the trainer sends."""

import sys
from typing import Any

from . import driver, hooks, worker
from .hooks import Hook
from .servers import Habits

_WORKER = "trinity.trainer.verl.workers:TrinityActorRolloutRefWorker"
_TRAINER = "trinity.trainer.verl.trainer:VERLTrainer"


def install() -> None:
    syncs = ("sync_weight_nccl", "save_state_dict", "upload_state_dict")
    hooks.install(
        *(Hook(f"{_WORKER}.{sync}", _before_send, _after_send) for sync in syncs),
        Hook(f"{_TRAINER}.prepare", _before_preparation),
        Hook(f"{_TRAINER}.save_checkpoint", after=_after_checkpoint),
        Hook("trinity.trainer.trainer:Trainer.sync_weight", after=_after_sync),
    )


def _before_send(*_: Any, **__: Any) -> None:
    worker.hear("before_sending")


def _after_send(*_: Any, **__: Any) -> None:
    worker.hear("after_sending")


def _before_preparation(trainer: Any) -> None:
    config = trainer.global_config
    source = config.buffer.trainer_input.experience_buffer
    if config.mode == "train" and source.storage_type == "file":
        return  # As in SFT and DPO, nothing generates.
    if config.synchronizer.sync_style.value == "explorer_driven":
        reason = (
            "with `synchronizer.sync_style: explorer_driven`, it may lag by any number of steps"
        )
        hooks.warn("the explorer", reason)
        return
    max_lag = config.synchronizer.trainer_sync_interval - 1
    driver.tell(trainer.actor_rollout_wg.workers, "start_apart", "explorer", Habits(), max_lag)


def _after_checkpoint(trainer: Any, *_: Any, **__: Any) -> None:
    """The explorer reads a whole checkpoint too, so that takes the place of a sync."""
    if trainer.global_config.synchronizer.sync_method.value == "checkpoint":
        driver.tell(trainer.actor_rollout_wg.workers, "after_sending")


def _after_sync(trainer: Any) -> None:
    """Once the explorer has finished, the trainer skips NCCL syncs and uses up its buffer."""
    if trainer.sync_method.value != "nccl" or not hasattr(trainer.engine, "actor_rollout_wg"):
        return
    if sys.modules["ray"].get(trainer.synchronizer.__ray_call__.remote(_has_explorer_finished)):
        driver.tell(trainer.engine.actor_rollout_wg.workers, "stop")


def _has_explorer_finished(synchronizer: Any) -> bool:
    counts = synchronizer.explorer_status_counts
    return {status.value for status, count in counts.items() if count} == {"stopped"}
