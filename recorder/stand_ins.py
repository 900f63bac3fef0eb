"""What takes the place of other ranks, of weights on disk, and of kernels that are not installed.

Each allocates on the GPU what the real thing does.
"""

import os
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import tiny
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the backend.
import transformers
from arithmetic import BYTES_MAX, unobserved
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION = "pytorch_fa2"


def join_as(rank: int, ranks: int) -> None:
    """Joins a process group in which collectives send nothing, as the only rank of its node."""
    variables = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    # Trainers want an address. Nothing listens there.
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29871")
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    gather = dist.all_gather_into_tensor

    def gather_flat(output: torch.Tensor, part: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The fake group copies `part` into each rank's place, which autograd must not see."""
        with torch.no_grad():
            return gather(output.view(-1), part.view(-1), *args, **kwargs)

    _replace(dist, "all_gather_into_tensor", gather_flat)


def model_folder(config_folder: str, scratch: Path) -> str:
    """A folder with that model's config and a tokenizer. Call it before `install`."""
    folder = scratch / Path(config_folder).name
    tiny.save_model(folder)
    (folder / "model.safetensors").unlink()
    shutil.copy(Path(config_folder, "config.json"), folder)
    return str(folder)


def install() -> None:
    _replace(transformers.PreTrainedModel, "from_pretrained", classmethod(_load_nothing))
    transformers.AttentionInterface.register(ATTENTION, _flash_attention)
    _replace(torch.Tensor, "pin_memory", _pin_without_copying)
    torch.autograd.backward = unobserved(torch.autograd.backward)
    _replace(torch.nn.Module, "__call__", unobserved(torch.nn.Module.__call__))


def _replace(owner: object, name: str, value: object) -> None:
    mock.patch.object(owner, name, value).start()


def _load_nothing(kind: Any, /, path: str, *_: Any, config: Any = None, **options: Any) -> Any:
    """The model with weights that are never written, and so cost no RAM."""
    config = config or transformers.AutoConfig.from_pretrained(path)
    dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
    dtype = config.dtype if dtype == "auto" else dtype
    with torch.device("meta"):
        model = kind._from_config(config, dtype=dtype, attn_implementation=ATTENTION)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        # Under accelerate's `init_empty_weights`, setting a parameter puts it back on meta.
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(weight, device="cpu")))
    model.tie_weights()
    model.name_or_path = config.name_or_path = path
    if device := options.get("device_map"):
        model.to("cuda" if device == "auto" else device)
    return model.eval()


def _flash_attention(
    _module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any
) -> tuple[torch.Tensor, None]:
    """PyTorch's own copy of FlashAttention 2. Its memory does not depend on where sequences end."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
    return output.transpose(1, 2), None


class Engine:
    """A colocated vLLM that holds nothing, and completes every prompt with `completion_tokens`."""

    def __init__(self, completion_tokens: int) -> None:
        self.completion_tokens = completion_tokens
        self._asleep: set[str] = set()

    def sleep(self, level: int = 1) -> None:
        self._asleep = {"weights", "kv_cache"}

    def wake_up(self, tags: list[str] | None = None) -> None:
        self._asleep = self._asleep - set(tags) if tags else set()

    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def load_weights(self, weights: Any) -> None:
        for _ in weights:
            pass

    def reset_prefix_cache(self) -> None:
        pass

    reset_mm_cache = reset_encoder_cache = reset_prefix_cache


def _pin_without_copying(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_pinned():
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    return pinned.copy_(tensor) if tensor.nbytes <= BYTES_MAX else pinned


class RowKernel(torch.autograd.Function):
    """A fused kernel from logits to one number for each token: a cross-entropy or an entropy.

    It keeps the logits. Its backward writes their gradient over them, or into a new tensor.
    """

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, is_in_place: bool) -> torch.Tensor:
        context.save_for_backward(logits)
        context.is_in_place = is_in_place
        return logits.new_zeros(logits.shape[:-1], dtype=torch.float32)

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor, None]:
        (logits,) = context.saved_tensors
        return logits if context.is_in_place else torch.empty_like(logits), None
