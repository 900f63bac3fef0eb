"""Records one rank of verl's colocated worker. The rollout engine is another process, and left out."""

import argparse
import asyncio
import runpy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import meter
import stand_ins
import torch
import verl
from arithmetic import is_over_double, small_arithmetic, unobserved
from verl.utils import tensordict_utils, torch_functional
from verl.workers import engine_workers
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.rollout import base

VERL = Path(verl.__file__).parent
# Importing it would import vLLM.
SENDER = VERL / "workers/rollout/vllm_rollout/bucketed_weight_transfer.py"


class Rollout(base.BaseRollout):  # type: ignore[misc]
    """Runs verl's bucketed sender, to a receiver that takes nothing."""

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass

    async def update_weights(self, weights: Any, **_: Any) -> None:
        bucket_mib = self.config.checkpoint_engine.update_weights_bucket_megabytes
        sender = runpy.run_path(str(SENDER))["BucketedWeightSender"]("", bucket_mib)
        sender._init_socket = lambda: setattr(sender, "socket", Socket())
        await sender.async_send_weights(weights)


class Socket:
    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


def adapt_verl(options: argparse.Namespace) -> None:
    base._ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.Rollout"
    torch.multiprocessing.reductions.reduce_tensor = lambda _: None
    engine_workers.set_numa_affinity = lambda: None
    if options.fixed_segments:
        engine_workers.set_expandable_segments = lambda _: None

    def cross_entropy(logits: torch.Tensor, _labels: Any, inplace_backward: bool) -> Any:
        return stand_ins.RowKernel.apply(logits, inplace_backward), None

    torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE = True
    torch_functional.cross_entropy_loss = cross_entropy
    if is_over_double():  # It cannot run Triton. The only thing that verl compiles is the entropy.
        entropy = mock.Mock(return_value=lambda logits: stand_ins.RowKernel.apply(logits, False))
        mock.patch("torch.compile", entropy).start()

    # Gradients are garbage, and verl would skip a step whose norm is not finite.
    engine = transformer_impl.FSDPEngine
    always_finite = mock.patch("torch.isfinite", lambda _: True)
    engine.optimizer_step = unobserved(always_finite(engine.optimizer_step))


def sequence_lengths(count: int, mean: int, longest: int) -> list[int]:
    """Lengths from half the mean up to `longest`, in the order that verl's balancing leaves."""
    if longest <= mean or count == 1:
        return [mean] * count
    shortest = mean // 2
    power = (longest - mean) / (mean - shortest)
    steps = [(index / (count - 1)) ** power for index in range(count)]
    rising = [shortest + round((longest - shortest) * step) for step in steps]
    return rising[::2] + rising[1::2][::-1]


def batch(lengths: list[int], **settings: Any) -> Any:
    """What verl's driver sends to one rank. A quarter of each sequence is its prompt."""
    prompts = [length // 4 for length in lengths]
    responses = [length - length // 4 for length in lengths]
    columns = {
        "input_ids": [torch.ones(n, dtype=torch.long) for n in lengths],
        "position_ids": [torch.arange(n) for n in lengths],
        "prompts": [torch.ones(n, dtype=torch.long) for n in prompts],
    }
    for name in ("responses", "response_mask", "loss_mask"):
        columns[name] = [torch.ones(n, dtype=torch.long) for n in responses]
    for name in ("old_log_probs", "ref_log_prob", "advantages"):
        columns[name] = [torch.zeros(n) for n in responses]
    nested = {
        name: torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        for name, rows in columns.items()
    }
    return tensordict_utils.get_tensordict(nested, {"pad_token_id": 0, **settings})


def record(options: argparse.Namespace, scratch: Path) -> None:
    with hydra.initialize_config_dir(str(VERL / "trainer/config"), version_base=None):
        config = hydra.compose("ppo_trainer", options.settings)
    roles = config.actor_rollout_ref
    ranks = config.trainer.nnodes * config.trainer.n_gpus_per_node
    roles.model.path = stand_ins.model_folder(roles.model.path, scratch)
    roles.model.override_config = {"attn_implementation": stand_ins.ATTENTION}
    stand_ins.join_as(options.rank, ranks)
    stand_ins.install()
    adapt_verl(options)

    has_lora = roles.model.lora_rank > 0
    has_reference = roles.actor.use_kl_loss or config.algorithm.use_kl_in_reward
    role = "actor_rollout_ref" if has_reference and not has_lora else "actor_rollout"
    count = config.data.train_batch_size * roles.rollout.n // ranks
    mini_batch = roles.actor.ppo_mini_batch_size * roles.rollout.n
    common = {"temperature": roles.rollout.temperature}
    infer = {**common, "compute_loss": False, "calculate_entropy": False}
    update = {**common, "mini_batch_size": mini_batch, "global_batch_size": mini_batch}
    update["calculate_entropy"] = roles.actor.calculate_entropy or roles.actor.entropy_coeff != 0
    lengths = sequence_lengths(count, options.mean_tokens, options.max_tokens)

    gauge = meter.Meter(options)
    with gauge.phase("start-up"):
        worker = engine_workers.ActorRolloutRefWorker(roles, role)
        worker.init_model()

    def sync() -> None:
        asyncio.run(worker.update_weights())

    def compute(method: Callable[[Any], Any], **settings: Any) -> None:
        with small_arithmetic():
            method(batch(lengths, **settings))

    old = partial(compute, worker.compute_log_prob, **infer | {"calculate_entropy": True})
    passes: dict[str, Callable[[], None]] = {"old log-probs": old}
    if has_reference and has_lora:
        passes["reference"] = partial(
            compute, worker.compute_log_prob, **infer, no_lora_adapter=True
        )
    elif has_reference:
        passes["reference"] = partial(compute, worker.compute_ref_log_prob, **infer)
    train = partial(compute, worker.update_actor, **update)

    with gauge.phase("sync 0"):
        sync()
    phases: dict[str, Callable[[], None]] = {**passes, "update": train, "sync": sync}
    for step in range(1, options.steps + 1):
        for name, work in phases.items():
            with gauge.phase(f"{name} {step}"):
                work()

    def up_to_the_update() -> None:
        for work in (sync, *passes.values()):
            work()

    if options.squeeze:
        gauge.squeeze(up_to_the_update, train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    meter.add_arguments(parser)
    parser.add_argument("--rank", type=int, default=0, help="the rank to play")
    parser.add_argument("--squeeze", action="store_true", help="find the update's least capacity")
    parser.add_argument("--max-tokens", type=int, default=0, help="by default, all are the mean")
    parser.add_argument(
        "--fixed-segments", action="store_true", help="never let verl turn on expandable_segments"
    )
    parser.add_argument("settings", nargs="+", help="as for verl.trainer.main_ppo")
    with tempfile.TemporaryDirectory() as scratch:
        record(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
