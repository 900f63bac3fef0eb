"""Runs training steps on GPU 0, and prints torch.cuda's peaks as one line of JSON for each shape.

The process is rank 0 of a group whose collectives send nothing, so one GPU holds exactly what
one rank of a sharded job would. The values that it computes mean nothing.

It stops after a shape that fails or leaves a tensor behind, which would spoil the next one's peaks.
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from bundle import shapes
from bundle.llama import Llama, flash_attention
from bundle.shapes import Shape

Builder = Callable[[Shape], Any]
TEMPERATURE = 0.7
ROWS_AT_ONCE = 32


class FusedLogProbs(torch.autograd.Function):
    """Holds what a fused cross-entropy kernel holds, plus a few rows of scratch."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, overwrite: bool) -> Tensor:
        totals = torch.cat([rows.logsumexp(-1) for rows in logits.split(ROWS_AT_ONCE)])
        ctx.overwrite = overwrite
        ctx.save_for_backward(logits, labels, totals)
        return (logits.gather(-1, labels).squeeze(1) - totals).float()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, totals = ctx.saved_tensors
        scale = incoming[0].to(logits.dtype)[:, None]
        gradient = logits.detach() if ctx.overwrite else logits.clone()
        gradient.sub_(totals[:, None]).exp_().mul_(-scale)
        return gradient.scatter_add_(-1, labels, scale), None, None


def plain_model(shape: Shape) -> Any:
    return Llama(shape.model.config(), shape.checkpointing)


def transformers_model(shape: Shape) -> Any:
    import transformers

    def attend(
        _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
    ) -> Any:
        return flash_attention(query, key, value), None

    transformers.AttentionInterface.register("scoreless", attend)
    config = transformers.AutoConfig.for_model(**shape.model.config(), use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="scoreless")
    options = {"use_reentrant": False}
    if shape.checkpointing and hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable(activation_checkpointing_kwargs=options)
    elif shape.checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    return model


def choose_builder(wanted: str) -> tuple[str, Builder]:
    """transformers' classes where they work, since that is what trainers run."""
    if wanted != "plain":
        try:
            import transformers

            if int(transformers.__version__.split(".")[0]) < 5:
                raise ImportError(f"transformers {transformers.__version__} is older than 5")
            with torch.device("meta"):
                for shape in shapes.SMALL:
                    transformers_model(shape)
            return f"transformers {transformers.__version__}", transformers_model
        except Exception as error:  # A broken install can raise anything.
            if wanted == "transformers":
                raise
            print(f"using the plain model: {error!r}", file=sys.stderr)
    return "plain PyTorch", plain_model


@contextmanager
def sharded(shape: Shape, build: Builder) -> Iterator[Any]:
    """The model in verl's units: each layer, an untied embedding, and the root."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=shape.shards)
    try:
        with torch.device("meta"):
            model = build(shape)
        embedding, tied = model.model.embed_tokens, shape.model.tie_word_embeddings
        if tied:
            model.lm_head.weight = embedding.weight
        mesh = init_device_mesh("cuda", (shape.shards,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for unit in [*model.model.layers, *([] if tied else [embedding]), model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=shape.reshard)
        model.to_empty(device="cuda")
        if tied:
            model.lm_head.weight = embedding.weight
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.to_local().normal_(std=0.02)
            for buffer in model.buffers():
                buffer.fill_(1)
        yield model
    finally:
        dist.destroy_process_group()


def loss(model: nn.Module, ids: Tensor, shape: Shape) -> Tensor:
    output = model(ids)
    logits: Tensor = getattr(output, "logits", output).squeeze(0).div_(TEMPERATURE)
    if shape.logprob == "fused":
        scores: Tensor = FusedLogProbs.apply(logits, ids.T, not shape.entropy)
    else:
        scores = logits.float().log_softmax(-1).gather(-1, ids.T).squeeze(1)
    if shape.entropy:
        probabilities = logits.softmax(-1)
        scores = scores + logits.logsumexp(-1) - (probabilities * logits).sum(-1)
    return scores.mean()


def peaks_of(work: Callable[[], object]) -> dict[str, int]:
    """Of the second run. The first makes what lasts: AdamW's state and cuBLAS's workspaces."""
    work()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    work()
    torch.cuda.synchronize()
    return {
        "allocated_bytes": torch.cuda.max_memory_allocated(),
        "requested_bytes": torch.cuda.memory_stats()["requested_bytes.all.peak"],
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "floor_bytes": floor(),
    }


def forward(shape: Shape, model: nn.Module, ids: Tensor) -> dict[str, int]:
    @torch.no_grad()
    def score() -> None:
        loss(model.eval(), ids, shape)
        # Units that stayed gathered would change the next pass, and hide the parameters' shards.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    return peaks_of(score)


def train(shape: Shape, model: nn.Module, ids: Tensor) -> dict[str, int]:
    optimizer = torch.optim.AdamW(model.train().parameters(), foreach=True)

    def step() -> None:
        for _ in range(shape.micro_batches):
            loss(model, ids, shape).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return peaks_of(step)


def measure(shape: Shape, build: Builder) -> dict[str, dict[str, int]]:
    ids = torch.randint(shape.model.vocab_size, (1, shape.tokens)).cuda()
    with sharded(shape, build) as model:
        passes = {"forward": forward(shape, model, ids)}
        torch.cuda.empty_cache()
        return passes | {"train": train(shape, model, ids)}


def floor() -> int:
    """What the GPU holds outside PyTorch's allocator, other processes' memory included."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def clean_up() -> int:
    """Frees all that a shape made. Returns how much of that was cuBLAS's workspaces."""
    # A finalizer in one collection can leave garbage for the next.
    gc.collect()
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return before - torch.cuda.memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["auto", "plain", "transformers"], default="auto")
    parser.add_argument("shapes", nargs="+", help="names from shapes.py")
    arguments = parser.parse_args()
    known = {shape.name(): shape for shape in shapes.FULL + shapes.SMALL}

    model_code, build = choose_builder(arguments.model)
    torch.cuda.set_device(0)
    print(json.dumps({"model_code": model_code, "context_bytes": floor()}), flush=True)
    for name in arguments.shapes:
        try:
            passes = measure(known[name], build)
        except Exception as error:
            print(json.dumps({"shape": name, "failure": repr(error)}), flush=True)
            raise
        print(json.dumps({"shape": name, **passes, "workspace_bytes": clean_up()}), flush=True)
        if torch.cuda.memory_allocated():
            break


if __name__ == "__main__":
    main()
