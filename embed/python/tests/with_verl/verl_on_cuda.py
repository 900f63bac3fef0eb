"""Checks the guard against verl's offloading under PyTorch's CUDA build, over the double.

On a CPU, an offload moves nothing. Here it does, but kernels compute nothing, so the passes are
cut down to a call of the model and a backward.
"""

import importlib
import os
import tempfile
import warnings
from pathlib import Path

import order
import tiny
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the backend.
from verl.workers import engine_workers
from verl.workers.engine.fsdp import transformer_impl
from verl_job import LORA, A, Job, settings_for
from verl_ranks import OFFLOADS

import shardlock

# verl's settings, and a transition that they must lead to.
CASES = {
    "resident": ([], "sync actor rollout"),
    "offloaded": (OFFLOADS, "onload critic.optimizer host=drop"),
    "offloaded-lora": ([*OFFLOADS, *LORA], "sync actor rollout only=adapter via=host"),
    "offloaded-lora-real-base": (
        [*OFFLOADS, *LORA, f"{A}.rollout.load_format=safetensors"],
        "start rollout",
    ),
    "streamed": ([f"{A}.actor.fsdp_config.offload_policy=True"], "sync actor rollout via=host"),
}
# The recipe counts a dummy base under an adapter as loaded, and has no first sync that sends it.
WITHOUT_RECIPE = {"offloaded-lora"}
# What `Job` does without reading a setting.
LAUNCH = f"""
    trainer.n_gpus_per_node=1 trainer.val_before_train=False algorithm.adv_estimator=gae
    data.train_batch_size=4 {A}.actor.ppo_mini_batch_size=2 critic.ppo_mini_batch_size=2
    {A}.actor.use_kl_loss=True
""".split()


def run_model(engine, data, loss_function, forward_only=False):
    logits = engine.module(input_ids=torch.zeros(1, 4, dtype=torch.long).cuda()).logits
    if not forward_only:
        logits.sum().backward()
    return {"loss": [0.0], "metrics": {}, "model_output": {}}


def main(out):
    assert torch.cuda.is_available()
    model = tiny.save_model(out / "model", tied=False)
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29871")
    os.environ["SHARDLOCK_JOURNAL"] = str(out / "journals")
    dist.init_process_group("cpu:gloo,cuda:fake", f"file://{out}/store", rank=0, world_size=1)
    warnings.simplefilter("error", shardlock.ViolationWarning)
    transformer_impl.FSDPEngine.forward_backward_batch = run_model
    transformer_impl.fsdp2_clip_grad_norm_ = lambda *_, **__: torch.ones(())
    engine_workers.set_expandable_segments = lambda _: None  # The double has none.
    torch.backends.cuda.enable_cudnn_sdp(False)
    importlib.import_module("shardlock.verl")
    for case, (settings, sign) in CASES.items():
        with Job(model, *settings, critic=True) as job:
            job.step()
            job.step()
            folder = job.guard._judge._journal.parent
            if case not in WITHOUT_RECIPE:
                launch = [*settings_for(model), *LAUNCH, *settings]
                order.assert_follows(order.read_journal(folder), "verl", 1, launch, is_on_gpu=True)
            job.worker.save_checkpoint(str(out / case))
            job.step()
            job.worker.load_checkpoint(str(out / case))
            job.step()
            seen = job.guard.transitions
        assert sign in seen, seen
        assert ("offload actor" in seen) == case.startswith("offloaded"), seen
        report = shardlock.replay(folder)
        assert report.verdict == "ok", report
    print(f"verl's offloading raised no alarm in {len(CASES)} cases")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
