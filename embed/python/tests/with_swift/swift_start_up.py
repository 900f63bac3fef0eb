"""`swift_start_up.py FOLDER OPTION...`: `swift rlhf` as the first of two ranks, on PyTorch's CUDA
build over the driver double, up to its first step. It prints what the GPU holds by then.

ms-swift, its moves and the sharding are real. The double computes nothing, so the other rank is a
process group that does nothing, and vLLM is an engine that only sleeps and wakes.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")

import swift_commands  # isort: skip
import swift
import torch.distributed as dist
from swift.pipelines import rlhf_main
from swift.rlhf_trainers import GRPOTrainer, rollout_mixin
from torch.testing._internal.distributed.fake_pg import FakeStore


class Engine:
    def sleep(self, level=1, **_):
        pass

    def wake_up(self, tags=None):
        pass

    def reset_mm_cache(self):
        pass


def stop(trainer, model, *_, **__):
    weight = model.get_input_embeddings().weight
    print(
        f"ms-swift {swift.__version__} has {len(weight.to_local())} of {len(weight)} rows", end=""
    )
    print(f" on {weight.device}")
    sys.exit()


if __name__ == "__main__":
    folder, *options = sys.argv[1:]
    command = swift_commands.prepare(Path(folder), f"{folder}/out")["grpo"]
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mixin = rollout_mixin.RolloutTrainerMixin
    mixin._prepare_vllm_engine = lambda _: SimpleNamespace(engine=Engine())
    GRPOTrainer.training_step = stop
    rlhf_main([*command.split(), *swift_commands.COLOCATED.split(), *options])
