"""Trinity-RFT's own command, with its trainer and no explorer."""

from verl_setup import models  # isort: skip

import json
from dataclasses import fields

import pytest
from verl_commands import assert_stopped_once, run_under_ray, watched

from shardlock._verl import remedies

trinity = pytest.importorskip("trinity.common.config")


def test_trinity_trains_until_a_sync_is_skipped(tmp_path):
    config = {
        "project": "tiny",
        "name": "ppo",
        "mode": "train",
        "checkpoint_root_dir": str(tmp_path),
        "algorithm": {"algorithm_type": "ppo", "sample_strategy": "trinity_samples.Samples"},
        "model": {
            "model_path": str(models() / "tied"),
            "max_model_len": 16,
            "max_response_tokens": 8,
        },
        "cluster": {"node_num": 1, "gpu_per_node": 1},
        "buffer": {
            "train_batch_size": 2,
            "trainer_input": {"experience_buffer": {"name": "unused", "storage_type": "queue"}},
        },
        "synchronizer": {"sync_method": "checkpoint", "sync_interval": 2},
        "monitor": {"monitor_type": "tensorboard"},
        "trainer": {
            "total_steps": 6,
            "use_remove_padding": False,
            "save_hf_checkpoint": "never",
            "trainer_config": {"model": {"override_config": {"attn_implementation": "sdpa"}}},
        },
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    run = run_under_ray(tmp_path, "trinity.cli.launcher", "run", "--config", "run.yaml")

    # Ray forwards an actor's output late, and drops the last lines if the command ends first.
    log = (tmp_path / "tiny/ppo/log/trainer.log").read_text()
    assert "stale-rollout: `generate explorer`" in log, run.stdout
    assert watched(run) == {"actor", "ref", "critic", "explorer"}
    assert_stopped_once(tmp_path / "journals", "stale-rollout", step=4)


def test_every_remedy_is_a_setting_of_trinity():
    known = {f"trainer.{field.name}" for field in fields(trinity.TrainerConfig)}
    for role in ("actor", "ref", "critic"):
        assert known > set(remedies.KEYS["trinity", role].values()) != set()
